"""Measurements of speed and memory. Run one as `python -m benchmarks.NAME` from the checkout.

Against other packages:
    speed.py       SevenNet against its makers' calculator: steps, fixed cost and start-up.
    plot.py        The figure of time and memory against the number of atoms.
    families.py    MACE and Nequix against their makers' calculators.
    mace_mh.py     The layout of MACE-MH-1 against mace-torch, its memory, and what many elements cost.
    nequip.py      NequIP against its makers' eager and compiled calculators.
    uma.py         UMA against fairchem's calculator: steps, start-up and memory.
    training.py    Fine-tuning SevenNet-0 against its makers' training: time, memory and errors.
    layers.py      Attention and the feed-forward layer against plain torch.

Against gpcalc itself:
    scaling.py     More ranks, more threads, more atoms, and the driver's own work.
    on_ranks.py    Dynamics on a small structure against a large one, and its driver against ASE's integrator.
    release.py     This checkout against another one: results, steps and start-up.
    clusters.py    Ray and torchrun against a local pool.
    overlap.py     How much of a slow exchange is hidden behind other work.
    projection.py  What a partition for up to 1,024 ranks would look like.
    derivatives.py What Hessian products and the heat flux cost, in steps.
    students.py    A distilled student, and multiple time steps with it, against its teacher.
    coupling.py    What LAMMPS adds to a step, and two ways of computing the beads of i-PI.
    dispersion.py  What D3 adds to a step.
    memory.py      Memory per atom.
    stress.py      The error of float32's stress.
    soak.py        A long run in which ranks are killed.

Of the hardware:
    peak.py        The share of a core's peak that the kernels reach.
    gpu.py         The GPU's tests, and its time per atom for each family.
    gpu_jobs.py    The part of that which times the other jobs.
    registers.py   The registers that the GPU's kernels need.

Shared by those, and by the tests:
    structures.py  Water, silicon and their like.
    dynamics.py    The steps that are timed, and the taking of turns.
    serial.py      The driver's and the collectives' work for a pool too large to start.
    peer.py        Another package's calculator, in its own environment.
    sevenn_training.py  The makers' training, in their environment.
    hosts.py       Several hosts on one machine.
"""
