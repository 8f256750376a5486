"""How tensors travel between ranks, in one order on every rank, in the reverse pass too.

A collective is an operation in which every rank takes part, such as a sum over all ranks. If one rank leaves one out,
the others wait for ever. `link.py` carries out collectives, and `chain.py` makes them differentiable. `post.py` is
the all-to-all between the ranks of one machine.
"""
