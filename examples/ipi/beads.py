"""gpcalc as a potential of i-PI, with all the beads of a ring polymer on one pool. input.xml shows how to name it."""

import os
import traceback

import ase.io
import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress
from ipi.utils.units import unit_to_internal

import gpcalc

__DRIVER_NAME__ = "gpcalc"  # i-PI looks for these two
__DRIVER_CLASS__ = "Beads"

ANGSTROM = unit_to_internal("length", "angstrom", 1.0)  # in i-PI's atomic units
ELECTRONVOLT = unit_to_internal("energy", "electronvolt", 1.0)


class Beads:
    """Computes the beads that i-PI hands over, several at a time.

    Args:
        template: A structure file with the atoms in i-PI's order. It gives their elements, which directions are
            periodic, and any charge and spin.
        batch_up_to: Beads of up to so many atoms are computed side by side. Larger ones are each split in space.
        verbosity: i-PI passes this to every potential.
        **arguments: Those of `GPCalculator`, such as `model` and `workers`.
    """

    def __init__(self, template, batch_up_to=500, verbosity=False, **arguments):
        self.template = ase.io.read(template)
        self.is_small = len(self.template) <= batch_up_to
        self.calc = gpcalc.GPCalculator(**arguments).start()
        self.calculators = []  # one for each bead, all on that pool

    def __call__(self, cells, positions):
        """Return the energy, forces, virial and extra text of each bead in these lists, or of a single one."""
        try:
            if isinstance(cells, list):
                return self.compute(cells, positions)
            return self.compute([cells], [positions])[0]
        except Exception:
            traceback.print_exc()
            os._exit(1)  # an exception would end only i-PI's polling thread, and the rest would wait for ever

    def compute(self, cells, positions):
        beads = [self.atoms(*bead) for bead in zip(cells, positions, strict=True)]
        if self.is_small:
            return [results(atoms) for atoms in gpcalc.evaluate(self.calc, beads)]
        while len(self.calculators) < len(beads):
            self.calculators.append(self.calc.share())
        for atoms, calc in zip(beads, self.calculators, strict=False):
            atoms.calc = calc  # so each bead keeps its neighbour lists from step to step
        return [results(atoms) for atoms in beads]

    def atoms(self, cell, positions):
        if len(positions) != len(self.template):
            raise ValueError(f"i-PI has {len(positions)} atoms, but the template has {len(self.template)}")
        atoms = self.template.copy()
        atoms.set_constraint()  # fixing atoms is i-PI's job
        atoms.cell = np.transpose(cell) / ANGSTROM  # i-PI's cell vectors are columns
        atoms.positions = positions / ANGSTROM
        return atoms


def results(atoms):
    if "error" in atoms.info:
        raise RuntimeError(atoms.info["error"])
    virial = -atoms.get_volume() * voigt_6_to_full_3x3_stress(atoms.get_stress())
    forces = atoms.get_forces() * ELECTRONVOLT / ANGSTROM
    return atoms.get_potential_energy() * ELECTRONVOLT, forces, virial * ELECTRONVOLT, ""
