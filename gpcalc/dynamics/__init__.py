"""Molecular dynamics that runs on the ranks, as the user's script sees it. `gpcalc.motion` has its arithmetic.

dynamics.py     Dynamics: ASE's interface, and the loop from one observer to the next
arguments.py    the checks of its arguments
cast.py         Cast: the masses and the constraints, read from the user's atoms
course.py       Course: keeps the user's atoms and the ranks' last whole step the same
variables.py    that step as the arrays of a checkpoint
pairing.py      the checks of the arguments about a student and its teacher
tutor.py        Tutor: a run's second model
watch.py        Watch: keeps the differences between the two, and warns of them
doubts.py       Doubts: keeps the deviations of a committee, saves uncertain frames, and stops the run
statistics.py   the displacements and the distribution functions that a run has recorded
"""
