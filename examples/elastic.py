"""Find silicon's elastic constants.

A strain changes the stress, and may also put forces on the atoms, which then move and relieve some of it. The Hessian
says how far they move, so no strained cell has to be relaxed.
"""

import numpy as np
from ase import units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain

from gpcalc import GPCalculator

STRAIN = 1e-4  # float64 keeps the digits that so small a difference needs

calc = GPCalculator("sevennet-0", workers=1, dtype="float64")
atoms = bulk("Si")
atoms.calc = calc
BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-5)


def stress_and_forces(strain):
    strained = atoms.copy()
    strained.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain), scale_atoms=True)
    return np.concatenate([calc.get_stress(strained), calc.get_forces(strained).ravel()])


slopes = np.array([stress_and_forces(strain) - stress_and_forces(-strain) for strain in STRAIN * np.eye(6)])
clamped, coupling = np.split(slopes / (2 * STRAIN), [6], axis=1)  # [6, 6] and [6, 3 atoms]

compliance = np.linalg.pinv(calc.get_hessian(atoms), rcond=1e-6)  # this leaves out the three translations
constants = (clamped - coupling @ compliance @ coupling.T / atoms.get_volume()) / units.GPa

print(constants.round(1))
print(f"C11 = {constants[0, 0]:.1f} GPa, C12 = {constants[0, 1]:.1f} GPa, C44 = {constants[3, 3]:.1f} GPa")
print(f"With the atoms clamped, C44 would be {clamped[3, 3] / units.GPa:.1f} GPa")
