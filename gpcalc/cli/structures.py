"""Read structure files as people save them. ASE and gemmi parse; this tidies, and refuses what is ambiguous."""

import argparse
import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from gpcalc.cli.formats import cif, espresso, gro, lammps, pdb, poscar, xyz
from gpcalc.cli.formats.elements import GivenElements
from gpcalc.errors import InputError
from gpcalc.runs.physics import density

_OPENERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_HEAD = 1 << 16  # characters from which the format is told
_OWN_READERS = {"cif": cif.frames, "gromacs": gro.frames, "proteindatabank": pdb.frames}
_TIDIED = ("extxyz", "xyz", "vasp", "espresso-in", "lammps-data", "lammps-dump-text")  # before ASE reads them


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        start = file.read(6)
    opener = next((opener for magic, opener in _OPENERS.items() if start.startswith(magic)), open)
    with opener(path, "rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    return io.TextIOWrapper(opener(path, "rb"), "utf-16" if wide else "utf-8-sig", errors="replace")


def _format_of(path: Path, scratch: Path) -> str:
    with _open_text(path) as file:
        head = file.read(_HEAD)
    if not head.strip():
        raise InputError("it is empty")
    if lammps.is_data_file(head):
        return "lammps-data"
    if lammps.is_dump(head):
        return "lammps-dump-text"
    if espresso.is_input(head):
        return "espresso-in"
    name = path.name.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".xz")
    sample = scratch / name.replace("poscar", "POSCAR").replace("contcar", "CONTCAR")
    sample.write_text(head.lstrip("\n"), "utf-8")
    for candidate, accepted in ((sample, [*_OWN_READERS, *_TIDIED]), (path, ioformats)):
        with contextlib.suppress(UnknownFileTypeError):
            if (found := filetype(str(candidate))) in accepted:
                return found
    raise InputError("neither its name nor its content tells its format: give ASE's name for it with --format")


def _lines(file: TextIO) -> Iterator[str]:
    """Each ends in a newline and in no other space. Blank lines at the end go, and so does DOS's end-of-file mark."""
    held = 0
    for line in file:
        if line := line.replace("\N{NO-BREAK SPACE}", " ").rstrip().rstrip("\x1a"):
            yield from ["\n"] * held
            yield f"{line}\n"
        held = 0 if line else held + 1


def _tidy_lines(path: Path, kind: str, lines: Iterator[str], given: GivenElements) -> Iterator[str]:
    match kind:
        case "extxyz" | "xyz":
            return xyz.tidy_lines(lines, given)
        case "vasp":
            return poscar.tidy_lines(lines, given, path)
        case "espresso-in":
            return espresso.tidy_lines(lines)
        case "lammps-dump-text":
            return map(lammps.tidy_dump_line, lines)
    return lines


def _frames(path: Path, kind: str | None, given: GivenElements, scratch: Path) -> Iterator[Atoms]:
    kind = kind or (filetype(str(path)) if path.is_dir() else _format_of(path, scratch))
    if kind not in ioformats:
        raise InputError(f"ASE has no format {kind!r}; `ase info --formats` lists them")
    if kind in _OWN_READERS:
        with _open_text(path) as source:
            yield from _OWN_READERS[kind](_lines(source), given)
        return
    if kind in _TIDIED:
        # ASE reads in the locale's encoding, which on a cluster may be ASCII.
        with _open_text(path) as source, (tidy := scratch / "tidy").open("w", errors="replace") as target:
            target.writelines(_tidy_lines(path, kind, _lines(source), given))
        path = tidy
    if kind.startswith("lammps-d"):
        yield from lammps.frames(path, kind, given)
    else:
        yield from ase.io.iread(str(path), ":", format=kind, do_not_split_by_at_sign=True)


def read_frames(args: argparse.Namespace) -> Iterator[Atoms]:
    """Results that the file holds are in each frame's `calc`."""
    path, done = args.file, 0
    path.stat()
    flags = {name: getattr(args, name) for name in ("charge", "spin") if getattr(args, name) is not None}
    try:
        with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
            for atoms in _frames(path, args.format, GivenElements.parse(args.elements), Path(scratch)):
                if not len(atoms):
                    raise InputError("it has no atoms")
                atoms.info |= flags
                yield atoms
                done += 1
        if not done:
            raise InputError("it holds no structure")
    except Exception as error:  # ASE's parsers fail in many ways
        cause = str(error) if isinstance(error, InputError) else f"its reader stops with {error!r:.200}"
        cause = f"{error} is not an element, or is missing" if isinstance(error, KeyError) else cause
        raise InputError(f"cannot read {f'frame {done} of ' * bool(done)}{path}: {cause}") from error


def read_frame(args: argparse.Namespace) -> Atoms:
    """The one that --frame names, or the last. It says on standard error what it has read."""
    return _announce(args, -1 if args.frame is None else args.frame)[0]


def announce_frames(args: argparse.Namespace) -> int:
    """Describe the first frame on standard error, and count those that can be read."""
    return _announce(args, 0)[1]


def _announce(args: argparse.Namespace, wanted: int) -> tuple[Atoms, int]:
    kept: deque[Atoms] = deque(maxlen=max(-wanted, 1))
    count, rest = 0, ""
    try:
        for atoms in read_frames(args):
            if wanted < 0 or count == wanted:
                kept.append(atoms)
            count += 1
    except InputError:
        if wanted < 0 or not kept:
            raise
        rest = " before one that cannot be read"
    if len(kept) != kept.maxlen:
        raise InputError(f"{args.file} has no frame {wanted}: it holds {count}")
    place = f"frame {wanted % count} of {count}{rest}{' (counted from 0)' * (count > 1)}"
    print(f"Read {args.file}, {place}: {describe(kept[0])}", file=sys.stderr, flush=True)
    return kept[0], count


def describe(atoms: Atoms) -> str:
    """What shows at a glance whether a file was understood."""
    facts = [atoms.get_chemical_formula(), f"{len(atoms):,} atom{'s' * (len(atoms) > 1)}"]
    if not atoms.cell.any():
        return ", ".join([*facts, "no cell"])
    lengths, angles = np.split(atoms.cell.cellpar(), 2)
    facts.append(f"cell {' x '.join(f'{x:.5g}' for x in lengths)} Å at {', '.join(f'{x:.4g}°' for x in angles)}")
    if not atoms.pbc.all():
        axes = " and ".join(axis for axis, periodic in zip("abc", atoms.pbc, strict=True) if periodic)
        facts.append(f"periodic along {axes} only" if axes else "not periodic")
    if atoms.cell.volume:
        facts.append(f"{density(atoms):.4g} g/cm³")
    return ", ".join(facts)
