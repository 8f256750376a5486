"""100 steps of Langevin dynamics on 3,000 atoms of water, with SevenNet-0 on two ranks."""

import numpy as np
from ase import Atoms, units
from ase.build import molecule

from gpcalc import Dynamics, GPCalculator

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

# The calculator divides the atoms between two worker processes, which are called ranks.
atoms.calc = GPCalculator("sevennet-0", workers=2)

# The ranks move the atoms too. Any of ASE's integrators would work in place of this one.
dynamics = Dynamics(
    atoms,
    timestep=0.5 * units.fs,
    temperature_K=300,
    damping=10 * units.fs,  # the thermostat acts quickly, since the molecules start far from equilibrium
    seed=0,
    logfile="-",  # print the log
    loginterval=10,
)
dynamics.run(100)

# The report shows each rank's share of the atoms, and where its time went.
print(atoms.calc.report())
