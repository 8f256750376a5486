"""How one structure is relaxed. It is all NumPy, and knows nothing of models, ranks or other structures.

goal.py         what is asked for, of which structure, and what comes of it
relaxation.py   Relaxation: takes one evaluation after another, and says where to evaluate next
coordinates.py  Coordinates: the numbers that are optimised, which are positions and a strain
lbfgs.py        InverseHessian: what the steps so far have shown of the curvature
symmetry.py     Symmetry: a space group, and the averages over it
"""
