"""One rank's part of a structure as a model sees it: local atoms, edges and the halo."""
