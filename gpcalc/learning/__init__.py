"""The arithmetic of training that needs no torch, so that the driver and the ranks share it.

- `examples`: a structure with its labels, and what a model gives for it
- `loss`: how much the two differ, and the derivatives of that
- `optimiser`: Adam, its schedule, and the average of the weights
- `soap`: the optimiser of students, which start from random weights
"""
