"""Read the structure file that a command names, and tell the user what was read."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ase import Atoms

from gpcalc.errors import InputError
from gpcalc.formats.frames import frames_in
from gpcalc.runs.physics import density


def read_frames(args: argparse.Namespace) -> Iterator[Atoms]:
    """Yield every frame of the file, with --charge and --spin applied. Results that it holds are in a frame's `calc`.

    Raises:
        InputError: A frame cannot be read. The frames before it have been yielded by then.
    """
    from_flags = {name: getattr(args, name) for name in ("charge", "spin") if getattr(args, name) is not None}
    for atoms in frames_in(args.file, args.format, args.elements):
        atoms.info |= from_flags
        yield atoms


def of_file(args: argparse.Namespace, path: Path) -> argparse.Namespace:
    """Return the options of a command that takes several files, as if it had been given only this one."""
    return argparse.Namespace(**vars(args) | {"file": path})


def read_frame(args: argparse.Namespace) -> Atoms:
    """Return the frame that --frame names, or else the last, and describe it on standard error."""
    found = find_frame(args)
    announce(args.file, found.atoms, index=found.place, count=found.frames, is_cut_short=found.is_cut_short)
    return found.atoms


class Found(NamedTuple):
    """One frame of a file. The rest is as in `announce`."""

    atoms: Atoms
    place: int
    frames: int
    is_cut_short: bool


def find_frame(args: argparse.Namespace) -> Found:
    """Find the frame that --frame names, or else the last."""
    wanted = -1 if args.frame is None else args.frame
    # Frame -n is known only at the end of the file. It is then the first of the n frames that were read last.
    kept: deque[Atoms] = deque(maxlen=max(-wanted, 1))
    count = 0
    is_cut_short = False
    try:
        for atoms in read_frames(args):
            if wanted < 0 or count == wanted:
                kept.append(atoms)
            count += 1
    except InputError:
        if wanted < 0 or not kept:
            raise
        is_cut_short = True
    if len(kept) != kept.maxlen:
        raise InputError(f"{args.file} has no frame {wanted}: it holds {count}")
    return Found(kept[0], wanted % count, count, is_cut_short)


def announce(path: Path, atoms: Atoms, *, index: int, count: int | None, is_cut_short: bool) -> None:
    """Say on standard error what has been read.

    Args:
        path: The file.
        atoms: The frame to describe.
        index: Its place in the file.
        count: How many frames could be read, if that is known.
        is_cut_short: Whether a frame that cannot be read follows them.
    """
    place = f"frame {index}" if count is None else f"frame {index} of {count}"
    if is_cut_short:
        place += " before one that cannot be read"
    if count != 1:
        place += " (counted from 0)"
    print(f"Read {path}, {place}: {describe(atoms)}", file=sys.stderr, flush=True)


def describe(atoms: Atoms) -> str:
    """Return the facts that show at a glance whether a file was understood: formula, cell and density."""
    noun = "atoms" if len(atoms) > 1 else "atom"
    facts = [atoms.get_chemical_formula(), f"{len(atoms):,} {noun}"]
    if not atoms.cell.any():
        return ", ".join([*facts, "no cell"])

    parameters = atoms.cell.cellpar()
    lengths = " x ".join(f"{length:.5g}" for length in parameters[:3])
    angles = ", ".join(f"{angle:.4g}°" for angle in parameters[3:])
    facts.append(f"cell {lengths} Å at {angles}")
    if not atoms.pbc.all():
        axes = " and ".join(axis for axis, periodic in zip("abc", atoms.pbc, strict=True) if periodic)
        facts.append(f"periodic along {axes} only" if axes else "not periodic")
    if atoms.cell.volume:
        facts.append(f"{density(atoms):.4g} g/cm³")
    return ", ".join(facts)
