"""Run one rank under each task of a job that srun, mpirun or torchrun has started.

Every task runs this script, as in `srun python attached.py`. Plain `python attached.py` is a job of one task.
"""

from ase import units
from ase.build import bulk

import gpcalc

# Only the first task goes on from here. The others stay in this call, and compute what the first one asks of them.
gpcalc.attach()

atoms = bulk("Si", cubic=True).repeat(4)
atoms.rattle(0.05, seed=0)
atoms.calc = gpcalc.GPCalculator("sevennet-0", launcher="attach")

dynamics = gpcalc.Dynamics(atoms, timestep=1 * units.fs, ensemble="nve")
dynamics.run(10)
print(atoms.calc.report())
