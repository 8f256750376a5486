"""Read what stays the same during dynamics from the user's atoms, and refuse what the ranks cannot do."""

import zlib
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixCom

from gpcalc.calculator import GPCalculator, overridden_method
from gpcalc.domain.structure import list_briefly
from gpcalc.errors import InputError
from gpcalc.motion.displacements import assign_groups
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.system import Bodies, System

KNOWN_CONSTRAINTS = (FixAtoms, FixCartesian, FixCom)
_USE_ASE = "Use one of ASE's integrators, such as ase.md.verlet.VelocityVerlet or ase.md.langevin.Langevin."


class Cast(NamedTuple):
    """The elements, masses, constraints and periodic directions of all atoms."""

    system: System
    bodies: Bodies

    @classmethod
    def of(cls, atoms: Atoms, recipe: Recipe, known: "Cast | None" = None) -> "Cast":
        """Read the atoms. If nothing differs from `known`, that very object is returned.

        Raises:
            InputError: If the recipe cannot be applied to them.
        """
        free, fixes_centre = _read_constraints(atoms, recipe)
        masses = atoms.get_masses()
        if known is not None and known._describes(atoms, masses, free, fixes_centre):
            return known

        if len(atoms) == 0:
            raise InputError("dynamics needs at least one atom")
        is_usable = np.isfinite(masses) & (masses > 0)
        if not is_usable.all():
            raise InputError(f"the mass of atom {list_briefly(np.flatnonzero(~is_usable))} is not a number above 0")
        if recipe.ensemble == "npt" and not atoms.pbc.all():
            raise InputError('ensemble="npt" needs a structure that is periodic in all directions')

        numbers = atoms.get_atomic_numbers()
        groups = assign_groups(numbers, free) if recipe.msd_interval else np.zeros(len(atoms), np.int16)
        bodies = Bodies(np.arange(len(atoms)), numbers, masses, free, groups)
        system = System.of(bodies, atoms.pbc, fixes_centre)
        if system.freedom == 0 and (recipe.has_chain or recipe.thermostat == "bussi"):
            raise InputError("the constraints leave nothing free to move, so there is no temperature to hold")
        return cls(system, bodies)

    def constraints(self) -> str:
        """Describe the constraints in words that differ if their effect does."""
        parts = ["a fixed centre of mass"] if self.system.fixes_centre else []
        if self.system.is_pinned.any():
            free = self.bodies.free
            parts.append(f"{free.size - np.count_nonzero(free)} fixed coordinates (CRC {zlib.crc32(free.data):08x})")
        return " and ".join(parts) or "none"

    def _describes(self, atoms: Atoms, masses: np.ndarray, free: np.ndarray, fixes_centre: bool) -> bool:
        return (
            fixes_centre == self.system.fixes_centre
            and np.array_equal(atoms.pbc, self.system.pbc)
            and np.array_equal(atoms.numbers, self.bodies.numbers)
            and np.array_equal(masses, self.bodies.masses)
            and np.array_equal(free, self.bodies.free)
        )


def calculator_of(atoms: Atoms) -> GPCalculator:
    """Return the atoms' calculator, or raise an `InputError` if its forces are not simply those of its ranks."""
    calc = atoms.calc
    if not isinstance(calc, GPCalculator):
        found = "None" if calc is None else f"a {type(calc).__name__}"
        raise InputError(f"Dynamics needs a GPCalculator as atoms.calc, but that is {found}. {_USE_ASE}")
    if method := overridden_method(calc):
        raise InputError(f"{type(calc).__name__} has its own {method}, which Dynamics would not call. {_USE_ASE}")
    return calc


def _read_constraints(atoms: Atoms, recipe: Recipe) -> tuple[np.ndarray, bool]:
    """Return which coordinates are free, as [atoms, 3], and whether the centre of mass is fixed."""
    free = np.ones((len(atoms), 3), bool)
    fixes_centre = False
    for constraint in atoms.constraints:
        kind = type(constraint)  # a subclass, such as FixSubsetCom, does something else
        if kind is FixCom:
            fixes_centre = True
            continue
        if kind not in KNOWN_CONSTRAINTS:
            raise InputError(f"Dynamics knows FixAtoms, FixCartesian and FixCom, but not {kind.__name__}. {_USE_ASE}")
        if recipe.ensemble == "npt":
            raise InputError(
                f'ensemble="npt" moves every atom with the cell, so it cannot keep to {kind.__name__}. '
                "Of the constraints, it takes only FixCom."
            )
        try:
            free[constraint.index] &= ~constraint.mask if kind is FixCartesian else False
        except IndexError as error:
            raise InputError(f"{kind.__name__} names an atom that does not exist: {error}") from None
    return free, fixes_centre
