"""Two steps of dynamics on a large crystal of silicon.

The argument is the number of cells along each side, with 8 atoms in a cell. It is 10 by default. `python large.py 50`
has a million atoms, and needs about 14 GiB.
"""

import sys

from ase import units
from ase.build import bulk

from gpcalc import Dynamics, GPCalculator

cells_per_side = int(sys.argv[1]) if len(sys.argv) > 1 else 10
atoms = bulk("Si", cubic=True).repeat(cells_per_side)
atoms.rattle(0.05, seed=0)
atoms.calc = GPCalculator("sevennet-0")

# The trajectory is binary and seldom written, since writing text on every step would cost more than the forces.
dynamics = Dynamics(atoms, timestep=1 * units.fs, ensemble="nve", trajectory="large.traj", loginterval=100)
dynamics.run(2)
print(atoms.calc.report())
