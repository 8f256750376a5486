"""Tell the format of a structure file, and hand the file to the reader for that format."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import ase.io
from ase import Atoms
from ase.io.formats import UnknownFileTypeError, filetype, ioformats

from gpcalc.errors import InputError
from gpcalc.formats import cif, espresso, gro, lammps, pdb, poscar, xyz
from gpcalc.formats.elements import GivenElements
from gpcalc.runtime import text

# Formats go by ASE's names for them.
_OWN_READERS = {"cif": cif.frames, "gromacs": gro.frames, "proteindatabank": pdb.frames}
_TIDIED = ("extxyz", "xyz", "vasp", "espresso-in", "lammps-data", "lammps-dump-text")  # ASE reads a corrected copy

_TELLING_CHARACTERS = 1 << 16  # the format is told from this much of a file's start
_DOS_END_OF_FILE = "\x1a"


def frames(path: Path, kind: str | None, given: GivenElements) -> Iterator[Atoms]:
    """Yield every frame of a file.

    Args:
        path: The file, or the directory of a format that is one.
        kind: ASE's name for the format, or None to tell it from the file's name and content.
        given: What the user has said about the elements.
    """
    with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
        kind = kind or _format_of(path, Path(scratch))
        if kind not in ioformats:
            raise InputError(f"ASE has no format {kind!r}; `ase info --formats` lists them")
        if kind in _OWN_READERS:
            yield from _OWN_READERS[kind](_clean_lines(path), given)
        elif kind in _TIDIED:
            with Path(scratch, "tidy").open("w", encoding="utf-8") as copy:
                copy.writelines(_tidy_lines(path, kind, given))
            # ASE gets an open file, since it would open a name in the locale's encoding, which may be ASCII.
            with Path(scratch, "tidy").open(encoding="utf-8") as copy:
                yield from _frames_of_copy(copy, kind, given)
        elif kind == "lammps-dump-binary":
            yield from lammps.binary_dump_frames(path, given)
        else:
            yield from ase.io.iread(str(path), ":", format=kind, do_not_split_by_at_sign=True)


def _format_of(path: Path, scratch: Path) -> str:
    """Return ASE's name for the format of a file."""
    if path.is_dir():
        return filetype(str(path))
    start = text.read_start(path, _TELLING_CHARACTERS)
    if not start.strip():
        raise InputError("it is empty")

    # These have no customary name, or one that ASE gives to another format.
    if lammps.is_data_file(start):
        return "lammps-data"
    if lammps.is_dump(start):
        return "lammps-dump-text"
    if espresso.is_input(start):
        return "espresso-in"

    # For the formats that are tidied here, ASE judges a decoded sample, whose name is spelled as it expects.
    name = path.name.lower().removesuffix(".gz").removesuffix(".bz2").removesuffix(".xz").removesuffix(".zst")
    sample = scratch / name.replace("poscar", "POSCAR").replace("contcar", "CONTCAR")
    sample.write_text(start.lstrip("\n"), "utf-8")
    kind = _format_by_ase(sample)
    if kind in _OWN_READERS or kind in _TIDIED:
        return kind

    kind = _format_by_ase(path)
    if kind in ioformats:
        return kind
    raise InputError("neither its name nor its content tells its format: give ASE's name for it with --format")


def _format_by_ase(path: Path) -> str:
    """Return the format that ASE takes a file for, or an empty string if it cannot tell."""
    with contextlib.suppress(UnknownFileTypeError):
        return filetype(str(path))
    return ""


def _clean_lines(path: Path) -> Iterator[str]:
    """Yield a file's lines, each ending in a newline and in no other space, without the blank lines at its end."""
    blank_lines = 0  # they are held back until a line with content shows that they are not the last
    for line in text.read_lines(path):
        content = line.replace("\N{NO-BREAK SPACE}", " ").rstrip().rstrip(_DOS_END_OF_FILE)
        if not content:
            blank_lines += 1
            continue
        yield from ["\n"] * blank_lines
        yield f"{content}\n"
        blank_lines = 0


def _tidy_lines(path: Path, kind: str, given: GivenElements) -> Iterator[str]:
    """Return the lines of a file, corrected so that ASE reads them as their author meant them."""
    lines = _clean_lines(path)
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


def _frames_of_copy(copy: TextIO, kind: str, given: GivenElements) -> Iterator[Atoms]:
    """Yield the frames that ASE reads from the corrected copy of a file."""
    if kind == "lammps-data":
        yield lammps.data_frame(copy, given)
    elif kind == "lammps-dump-text":
        yield from lammps.dump_frames(copy, given)
    else:
        yield from ase.io.iread(copy, ":", format=kind)
