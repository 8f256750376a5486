"""Read the structure file that a command names, and tell the user what was read."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator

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


def read_frame(args: argparse.Namespace) -> Atoms:
    """Return the frame that --frame names, or else the last, and describe it on standard error."""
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
    announce(args, kept[0], index=wanted % count, count=count, is_cut_short=is_cut_short)
    return kept[0]


def announce(args: argparse.Namespace, atoms: Atoms, *, index: int, count: int, is_cut_short: bool) -> None:
    """Say on standard error what has been read.

    Args:
        args: The command's options, which name the file.
        atoms: The frame to describe.
        index: Its place in the file.
        count: How many frames could be read.
        is_cut_short: Whether a frame that cannot be read follows them.
    """
    place = f"frame {index} of {count}"
    if is_cut_short:
        place += " before one that cannot be read"
    if count > 1:
        place += " (counted from 0)"
    print(f"Read {args.file}, {place}: {describe(atoms)}", file=sys.stderr, flush=True)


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
