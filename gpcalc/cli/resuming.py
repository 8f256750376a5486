"""Whether the structure file that a resume names is the one that the run began with."""

import argparse
from typing import Any

import ase.io
import numpy as np
from ase import Atoms

from gpcalc.cli.formats.symmetry import same_crystal
from gpcalc.cli.structures import read_frame
from gpcalc.errors import InputError, warn
from gpcalc.runs.checkpoint import Checkpoint
from gpcalc.runs.outputs import TRAJECTORY

_TOLERANCE = 1e-4  # Å; another machine's rounding, or a copy in another text format, stays below it


def fingerprint(atoms: Atoms) -> list[float]:
    """A few sums that any change of positions, cell or periodicity would alter. A hash would notice rounding too."""
    weights = np.cos(np.outer([1.0, 2.3], np.arange(len(atoms))))
    return [*(weights @ atoms.positions).ravel().tolist(), *atoms.cell.array.ravel().tolist(), *map(float, atoms.pbc)]


def _agree(first: list[float], second: list[float]) -> bool:
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE)


def check_same_start(args: argparse.Namespace, stored: Checkpoint, notes: dict[str, Any]) -> None:
    if not args.file.exists():
        warn(f"{args.file} does not exist; the run goes on from its checkpoint")
        return
    given, now = read_frame(args), stored.atoms()
    remedy = "leave the file out to go on with that run, or choose another directory"
    if not np.array_equal(given.numbers, now.numbers):
        raise InputError(f"the run in {args.output} has other atoms than {args.file}: {remedy}")
    if _agree(fingerprint(given), fingerprint(now)):  # the run's own last structure
        return
    if "start" in notes:
        is_same = _agree(fingerprint(given), notes["start"])
    elif (first := _first_frame(args, stored)) is not None:
        # Atoms that symmetry generates may come in another order than when that run read them.
        same_cell = first.cell.volume and np.allclose(given.cell, first.cell, rtol=0, atol=_TOLERANCE)
        reordered = same_cell and same_crystal(first, given, _TOLERANCE)
        is_same = _agree(fingerprint(given), fingerprint(first)) or bool(reordered)
    else:
        warn(f"the run in {args.output} has no record of its start, so {args.file} cannot be compared with it")
        return
    if not is_same:
        raise InputError(
            f"the run in {args.output} began with other positions or another cell than {args.file}: {remedy}"
        )


def _first_frame(args: argparse.Namespace, stored: Checkpoint) -> Atoms | None:
    """A run's notes need not have a fingerprint."""
    if not stored.header["marks"][TRAJECTORY]:
        return None
    try:
        first = ase.io.read(args.output / TRAJECTORY, 0, do_not_split_by_at_sign=True)
    except Exception:  # the run's own check will say what is wrong with it
        return None
    return first if isinstance(first, Atoms) and first.info.get("step") == 0 else None
