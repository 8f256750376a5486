"""The option --repeat of `gpcalc md`, which makes a supercell of the input."""

import argparse
import math
import numbers
import sys
from typing import Any

from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixCom, FixedLine, FixedPlane, FixScaled

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.cli.structures import describe
from gpcalc.errors import InputError
from gpcalc.pool.budget import Sizes
from gpcalc.runtime.resources import available_memory

ONCE = [1, 1, 1]

# These act on each of their atoms alone, so that a copy of an atom can be held in the same way.
_ON_SINGLE_ATOMS = (FixAtoms, FixCartesian, FixScaled, FixedPlane, FixedLine)
_BYTES_PER_ATOM = 600  # in the driver alone
_GIB = 2**30


def along_each_vector(counts: list[int]) -> list[int]:
    """Return the three counts that the one or three numbers of --repeat stand for."""
    if len(counts) not in (1, 3):
        raise InputError(f"--repeat takes one number or three, but has {len(counts)}")
    return counts * 3 if len(counts) == 1 else counts


def repeated(args: argparse.Namespace, atoms: Atoms, calc: GPCalculator) -> Atoms:
    """Return the supercell that --repeat asks for, with its atoms in ASE's order, and describe it.

    Raises:
        InputError: The structure or one of its constraints cannot be repeated so, or the result cannot fit in memory.
    """
    counts = args.repeat
    copies = math.prod(counts)
    _check_periodic(atoms, counts)
    _check_constraints(atoms)
    state = _charge_and_spin(args, atoms, copies)
    _check_memory(len(atoms) * copies, calc)

    supercell = atoms.copy()
    supercell.info |= state
    supercell.constraints = [item for item in supercell.constraints if type(item) is not FixCom]
    # ASE loops over the copies in Python. One direction at a time gives the same order in far fewer rounds.
    for axis in (2, 1, 0):
        supercell *= [counts[axis] if other == axis else 1 for other in range(3)]
    supercell.constraints += [item for item in atoms.constraints if type(item) is FixCom]

    facts = [describe(supercell), *(f"{name} {value}" for name, value in state.items())]
    print(f"Repeated {' x '.join(map(str, counts))}: {', '.join(facts)}", file=sys.stderr, flush=True)
    return supercell


def _charge_and_spin(args: argparse.Namespace, atoms: Atoms, copies: int) -> dict[str, Any]:
    """Return those of all copies together, with their spins parallel. The flags already give the totals."""
    state = {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info}
    if "charge" in state and args.charge is None:
        state["charge"] = _number_in_info(atoms, "charge") * copies
    if "spin" in state and args.spin is None and _number_in_info(atoms, "spin") > 1:  # a singlet's is 0 or 1
        unpaired_electrons = state["spin"] - 1
        state["spin"] = unpaired_electrons * copies + 1
    return state


def _check_periodic(atoms: Atoms, counts: list[int]) -> None:
    is_periodic = atoms.pbc & atoms.cell.any(axis=1)
    if not is_periodic.any():
        raise InputError("--repeat needs a periodic structure, and this one is not periodic in any direction")
    possible = [count if periodic else 1 for count, periodic in zip(counts, is_periodic, strict=True)]
    if possible != counts:
        axes = " and ".join(axis for axis, periodic in zip("abc", is_periodic, strict=True) if not periodic)
        raise InputError(f"the structure is not periodic along {axes}: use --repeat {' '.join(map(str, possible))}")


def _check_constraints(atoms: Atoms) -> None:
    others = [type(item).__name__ for item in atoms.constraints if type(item) not in (*_ON_SINGLE_ATOMS, FixCom)]
    if others:
        raise InputError(f"--repeat cannot copy the constraint {others[0]}: make the supercell first, then add that")


def _check_memory(atom_count: int, calc: GPCalculator) -> None:
    """Refuse too many atoms before they are made. That starts the pool, since only the ranks know the model's needs."""
    available = available_memory()
    if atom_count * _BYTES_PER_ATOM > available:
        raise InputError(
            f"--repeat would make {atom_count:,} atoms, but the {available / _GIB:.2f} GiB of available memory "
            f"cannot hold more than {available // _BYTES_PER_ATOM:,}, even before the model's share"
        )
    engine_of(calc).run(lambda client: client.budget.check_step(Sizes(atom_count, ghosts=0, edges=0)))


def _number_in_info(atoms: Atoms, name: str) -> Any:
    value = atoms.info[name]
    if not isinstance(value, numbers.Real):
        raise InputError(f"--repeat cannot multiply the {name} {value!r:.40}: give that of the supercell with --{name}")
    return value
