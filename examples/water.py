"""100 steps of Langevin dynamics on 3,000 atoms of water, with SevenNet-0 on two ranks."""

import numpy as np
from ase import Atoms, units
from ase.build import molecule
from ase.md.langevin import Langevin

from gpcalc import GPCalculator

# Put a randomly turned molecule on each point of a 10 × 10 × 10 grid.
rng = np.random.default_rng(0)
spacing = 3.104  # Å, for 1 g/cm³
atoms = Atoms(cell=[10 * spacing] * 3, pbc=True)
for grid_point in np.ndindex(10, 10, 10):
    angle = rng.uniform(0, 360)  # degrees
    axis = rng.normal(size=3)
    water = molecule("H2O")
    water.rotate(angle, axis)
    water.translate(np.array(grid_point) * spacing)
    atoms += water

# This is the only line that needs gpcalc. It divides the atoms between two worker processes, which are called ranks.
atoms.calc = GPCalculator("sevennet-0", workers=2)

dynamics = Langevin(
    atoms,
    timestep=0.5 * units.fs,
    temperature_K=300,
    friction=0.1 / units.fs,
    fixcm=False,
    rng=rng,
    logfile="-",  # print the log
    loginterval=10,
)
dynamics.run(100)

# The report shows each rank's share of the atoms, and where its time went.
print(atoms.calc.report())
