"""One rank's part of a structure as a model sees it: local atoms, edges and the halo.

- `graph.py`: `Graph`, the one argument of every model.
- `shard.py`: makes a graph from new positions, for as long as the neighbour list holds.
- `geometry.py`: positions to edge vectors, and the gradients of those vectors to forces and virials.
- `batch.py`: several whole structures as one graph.
- `halo.py`: fetches the rows of ghost atoms from their owners, and returns their gradients.
- `workspace.py`: the memory, threads and clock that layers borrow.
- `fuser.py`: all that a layer knows about back ends.
"""
