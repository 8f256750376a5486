"""How tensors travel between ranks, in one order on every rank, in the reverse pass too."""
