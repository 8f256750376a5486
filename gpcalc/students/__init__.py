"""What the driver and the ranks both know of a student, the small model that `gpcalc distil` makes. It needs no torch.

design.py    its shape, and its first weights
products.py  the polynomials in its blocks
file.py      its file, and what that records of its making
frames.py    frames that a teacher has labelled
"""
