"""Drop silver atoms on a copper surface, with one of ASE's own integrators.

The calculator needs no restart when atoms or elements are added.
"""

import numpy as np
from ase import Atom, units
from ase.build import fcc111
from ase.constraints import FixAtoms
from ase.md.verlet import VelocityVerlet

from gpcalc import GPCalculator

START_HEIGHT = 3.5  # Å above the highest atom
KINETIC_ENERGY = 1.0  # eV

rng = np.random.default_rng(0)
atoms = fcc111("Cu", size=(3, 3, 3), vacuum=10)
is_bottom_layer = atoms.get_tags() == 3  # ASE numbers the layers from the top
atoms.set_constraint(FixAtoms(mask=is_bottom_layer))
atoms.calc = GPCalculator("sevennet-0", workers=1)

for _ in range(3):
    # A silver atom starts above a random point of the surface, and moves straight down.
    position = rng.random(2) @ atoms.cell[:2]
    position[2] = atoms.positions[:, 2].max() + START_HEIGHT
    silver = Atom("Ag", position)
    silver.momentum = [0, 0, -np.sqrt(2 * silver.mass * KINETIC_ENERGY)]
    atoms.append(silver)

    dynamics = VelocityVerlet(atoms, timestep=5 * units.fs)
    dynamics.run(50)
    print(f"{atoms.get_chemical_formula()}: {atoms.get_potential_energy():.2f} eV")
