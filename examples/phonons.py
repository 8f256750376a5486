"""Plot silicon's phonon bands, from its primitive cell, with phonopy (pip install phonopy).

phonopy finds the few displacements that symmetry leaves: here just one. The Hessian times a displacement gives its
forces with no anharmonic error, so only those rows of the supercell's Hessian are ever computed.
"""

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from phonopy import Phonopy
from phonopy.phonon.band_structure import get_band_qpoints_and_path_connections
from phonopy.structure.atoms import PhonopyAtoms

from gpcalc import GPCalculator

calc = GPCalculator("sevennet-0", workers=2)
atoms = bulk("Si")
atoms.calc = calc
BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-4)

cell = PhonopyAtoms(symbols=atoms.symbols, cell=atoms.cell[:], scaled_positions=atoms.get_scaled_positions())
phonons = Phonopy(cell, supercell_matrix=[5, 5, 5], primitive_matrix=np.eye(3))
phonons.generate_displacements(is_plusminus=False)
large = phonons.supercell
supercell = Atoms(large.symbols, large.positions, cell=large.cell, pbc=True)

displacements = np.array([moved.positions - large.positions for moved in phonons.supercells_with_displacements])
phonons.forces = -calc.get_hessian_product(supercell, displacements)
phonons.produce_force_constants()
print(f"{len(displacements)} product in place of {3 * len(supercell)}")

points = atoms.cell.bandpath(npoints=0).special_points
corners, connections = get_band_qpoints_and_path_connections([[points[name] for name in "GXWKGL"]])
phonons.run_band_structure(corners, path_connections=connections, labels=list("ΓXWKΓL"))
phonons.plot_band_structure().savefig("silicon-phonons.png")

phonons.run_qpoints([points["G"], points["X"]])
for name, frequencies in zip(("Gamma", "X"), phonons.qpoints.frequencies, strict=True):
    print(f"{name}:", *(f"{frequency:.3f}" for frequency in frequencies), "THz")
