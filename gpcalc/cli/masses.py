"""Repartition the masses of hydrogen atoms, which slows the fastest vibrations."""

import sys

import numpy as np
from ase import Atoms

from gpcalc.calculator import structure_of
from gpcalc.domain.structure import check_geometry, list_briefly
from gpcalc.errors import InputError, warn


def repartition(atoms: Atoms, hydrogen_mass: float) -> None:
    """Give each bonded hydrogen atom this mass, at its partner's cost. Every atom keeps its kinetic energy.

    Raises:
        InputError: If a partner would become lighter than its hydrogens. Nothing has changed then.
    """
    from gpcalc.domain.bonds import HYDROGEN, bonds_of  # other runs should not wait for SciPy's import

    structure = structure_of(atoms)
    check_geometry(structure)
    bonds = bonds_of(structure)
    bonds = bonds.where((atoms.numbers[bonds.first] == HYDROGEN) & (atoms.numbers[bonds.second] != HYDROGEN))
    hydrogens, places = np.unique(bonds.first, return_index=True)  # one may lie midway between two partners
    partners = bonds.second[places]
    if not len(hydrogens):
        warn("no hydrogen atom is bonded to a heavier non-metal, so --hydrogen-mass has no effect")
        return

    old = atoms.get_masses()
    masses = old.copy()
    masses[hydrogens] = hydrogen_mass
    np.subtract.at(masses, partners, hydrogen_mass - old[hydrogens])
    too_light = np.unique(partners[masses[partners] < hydrogen_mass])
    if len(too_light):
        raise InputError(
            f"--hydrogen-mass {hydrogen_mass:g} would leave atom {list_briefly(too_light)} lighter than its hydrogens, "
            f"with as little as {masses[too_light].min():.3g} u: choose a lower mass"
        )
    if atoms.has("momenta"):
        atoms.set_momenta(atoms.get_momenta() * np.sqrt(masses / old)[:, None], apply_constraint=False)
    atoms.set_masses(masses)
    of_all = np.count_nonzero(atoms.numbers == HYDROGEN)
    print(f"Gave {len(hydrogens):,} of {of_all:,} hydrogen atoms a mass of {hydrogen_mass:g} u", file=sys.stderr)
