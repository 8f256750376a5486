"""The arithmetic of molecular dynamics on one rank's atoms. It is all NumPy, and knows no model and no messages.

What a run is:
    recipe.py         Recipe: the ensemble, its targets and what is recorded.
    system.py         System and Bodies: the masses and the constraints, as totals and atom by atom.
    state.py          What is carried from one step to the next.

Integrating:
    integrator.py     Integrator: one step, in the parts between which forces are computed and the ranks add up.
    thermostats.py    Langevin's, Bussi's and the Nosé-Hoover chain.
    barostat.py       The cell's motion.
    noise.py          Random numbers that depend only on the seed, the step and the atom.
    explosion.py      When a run counts as exploded.

Keeping the division of the atoms good:
    lists.py          Whether the neighbour lists still hold.
    balance.py        Whether a new partition would pay.

Recording:
    records.py        Recorder: takes the samples that are due at a step.
    displacements.py  Mean squared displacements.
    distributions.py  Radial distribution functions.
    differences.py    How much a student's forces differ from its teacher's.
    heat_flux.py      Samples of the heat flux.
"""
