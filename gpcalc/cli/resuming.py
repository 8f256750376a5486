"""Check that the structure file that a resume names is the one that the run began with."""

import argparse
import math
from typing import Any

import ase.io
import numpy as np
from ase import Atoms

from gpcalc.cli import other_run
from gpcalc.cli.structures import read_frame
from gpcalc.errors import InputError, warn
from gpcalc.formats.symmetry import same_crystal
from gpcalc.runs.checkpoint import Checkpoint
from gpcalc.runs.outputs import TRAJECTORY

_TOLERANCE = 1e-4  # Å; another machine's rounding, or a copy in another text format, stays below it
# In a fingerprint, atom n has the weight cos(frequency * n). Any two unrelated values would do, but these are stored.
_FREQUENCIES = (1.0, 2.3)


def fingerprint(atoms: Atoms) -> list[float]:
    """Return 18 numbers that change with the positions, the cell or the periodicity.

    They are two weighted sums of the positions, the cell, and the three periodic flags. Unlike a hash, they can be
    compared with a tolerance.
    """
    weights = np.cos(np.outer(_FREQUENCIES, np.arange(len(atoms))))  # [2, atoms]
    sums = weights @ atoms.positions  # [2, 3], Å
    return np.concatenate([sums.ravel(), atoms.cell.array.ravel(), atoms.pbc]).tolist()


def _agree(first: Any, second: Any) -> bool:
    """Whether two fingerprints, or two cells, are equal within the tolerance."""
    return np.allclose(first, second, rtol=0, atol=_TOLERANCE)


def check_same_start(args: argparse.Namespace, stored: Checkpoint, notes: dict[str, Any]) -> None:
    """Refuse a structure file that is neither the run's first structure nor its latest one."""
    if not args.file.exists():
        warn(f"{args.file} does not exist; the run goes on from its checkpoint")
        return
    given = other_run.read(args).atoms if other_run.is_run(args.file) else read_frame(args)
    latest = stored.atoms()
    remedy = "leave the file out to go on with that run, or choose another directory"
    if np.array_equal(given.numbers, latest.numbers) and _agree(fingerprint(given), fingerprint(latest)):
        return
    copies = math.prod(notes["options"]["repeat"])
    if len(given) * copies != len(latest) or not np.array_equal(given.numbers, latest.numbers[: len(given)]):
        raise InputError(f"the run in {args.output} has other atoms than {args.file}: {remedy}")

    if "start" in notes:
        is_same = _agree(fingerprint(given), notes["start"])
    else:
        first = _first_frame(args, stored)
        if first is None:
            warn(f"the run in {args.output} has no record of its start, so {args.file} cannot be compared with it")
            return
        is_same = _agree(fingerprint(given), fingerprint(first)) or _is_reordered(first, given)
    if not is_same:
        raise InputError(
            f"the run in {args.output} began with other positions or another cell than {args.file}: {remedy}"
        )


def _is_reordered(first: Atoms, given: Atoms) -> bool:
    """Whether they are one crystal. Another release may generate a space group's atoms in another order."""
    if not first.cell.volume or not _agree(given.cell, first.cell):
        return False
    return same_crystal(first, given, _TOLERANCE)


def _first_frame(args: argparse.Namespace, stored: Checkpoint) -> Atoms | None:
    """Return the frame of step 0, if the trajectory has it. It stands in where the notes have no fingerprint."""
    if not stored.header["marks"][TRAJECTORY]:
        return None
    try:
        first = ase.io.read(args.output / TRAJECTORY, index=0, do_not_split_by_at_sign=True)
    except Exception:  # the run's own check will say what is wrong with it
        return None
    if isinstance(first, Atoms) and first.info.get("step") == 0:
        return first
    return None
