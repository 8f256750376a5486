"""LAMMPS data files and dumps. They number their atom types, and ASE would take types 1, 2 and 3 for H, He and Li.

ASE parses these files. This module tells it the atom style, and then finds the element of each type.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import ase.io
import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from gpcalc.errors import InputError, warn
from gpcalc.formats.elements import NO_ELEMENTS, GivenElements


class _Columns(NamedTuple):
    """The columns of a data file's Atoms section, in one atom style."""

    width: int  # their number, without the image flags that may follow
    type_column: int  # counted from 0


_STYLES = {
    "atomic": _Columns(width=5, type_column=1),  # id type x y z
    "charge": _Columns(width=6, type_column=1),  # id type charge x y z
    "molecular": _Columns(width=6, type_column=2),  # id molecule type x y z
    "full": _Columns(width=7, type_column=2),  # id molecule type charge x y z
}
_IMAGE_FLAGS = 3
_LIKE_MOLECULAR = ("angle", "bond")
_OTHER_STYLES = ("body", "dipole", "ellipsoid", "hybrid", "line", "peri", "sphere", "spin", "template", "tri")

# write_data names the units in the title, and a dump may name them in its first lines. None of these has Å.
_STATED_UNITS = re.compile(r"(?:\A.*\bunits *= *|ITEM: UNITS\s+)(lj|si|cgs|electron|micro|nano)\b")
_LINES_WITH_UNITS = 6
_BOX_WORD = re.compile(r"[pfsm]{2}|xy|xz|yz|abc|origin")
_MASS_TOLERANCE = 0.015  # u; covers older tables of weights, and tells a united CH₂ (14.027) from nitrogen


def is_data_file(start: str) -> bool:
    """Whether a file that starts so has a data file's count of atoms and its box."""
    has_count = re.search(r"(?m)^\s*\d+\s+atoms\b", start)
    return bool(has_count and re.search(r"(?m)^[^#]*\b(xlo\s+xhi|avec)\b", start))


def is_dump(start: str) -> bool:
    """Whether a file that starts so is a text dump."""
    return start.lstrip().startswith("ITEM:")


def tidy_dump_line(line: str) -> str:
    """Check a line of a dump, and hide a column of masses.

    ASE would guess the elements from such a column, and its older releases then forget the types.
    """
    if line.startswith("ITEM: BOX BOUNDS"):
        words = line.split()[3:]
        if not all(_BOX_WORD.fullmatch(word) for word in words):
            raise InputError(f"the line {line.strip()[:60]!r} does not say which directions are periodic")
    if line.startswith("ITEM: ATOMS"):
        return re.sub(r"\bmass\b", "ignored", line)
    return line


def data_frame(file: TextIO, given: GivenElements) -> Atoms:
    """Return the atoms of a data file."""
    _check_units(file)
    text = file.read().partition("\n")[2]  # the title may say anything
    elements = {} if given.of_types else _elements_of_types(text)
    file.seek(0)
    atoms = ase.io.read(file, format="lammps-data", atom_style=_style(text))
    assert isinstance(atoms, Atoms)
    types = atoms.arrays["type"]
    if not types.any():  # the atoms are given by their labels, which ASE has read as elements
        return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
    return _with_elements(atoms, types, elements or _given_elements(types, given))


def dump_frames(file: TextIO, given: GivenElements) -> Iterator[Atoms]:
    """Yield the frames of a text dump. --elements counts for more than the dump's own column of elements."""
    _check_units(file)
    columns = next((line.split() for line in file if line.startswith("ITEM: ATOMS")), [])
    file.seek(0)
    for atoms in ase.io.iread(file, ":", format="lammps-dump-text"):
        is_named_by_user = bool(given.of_types) and "type" in atoms.arrays
        if is_named_by_user or "element" not in columns:
            yield _by_type(atoms, given)
            continue
        if set(atoms.symbols) == {"C"} and len(np.unique(atoms.arrays.get("type", ()))) > 1:
            warn("every atom type is carbon, as LAMMPS writes when it is given no elements; --elements names them")
        yield Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)


def binary_dump_frames(path: Path, given: GivenElements) -> Iterator[Atoms]:
    """Yield the frames of a binary dump, which has only the numbers of the types."""
    for atoms in ase.io.iread(str(path), ":", format="lammps-dump-binary"):
        yield _by_type(atoms, given)


def _check_units(file: TextIO) -> None:
    """Refuse a file that says that its lengths are not in Å. The file is left at its start."""
    stated = _STATED_UNITS.search("".join(itertools.islice(file, _LINES_WITH_UNITS)))
    file.seek(0)
    if stated:
        raise InputError(
            f"it says that it is in {stated[1]} units, whose lengths are not Å: write it in metal or real units, "
            "or remove that statement if it is wrong"
        )


def _by_type(atoms: Atoms, given: GivenElements) -> Atoms:
    """Return a dump's frame with the elements that the user has given to its types."""
    types = atoms.arrays.get("type", atoms.numbers)  # older releases of ASE keep the types only as atomic numbers
    return _with_elements(atoms, types, _given_elements(types, given))


def _given_elements(types: np.ndarray, given: GivenElements) -> dict[int, str]:
    return {number: given.of_type(number) for number in np.unique(types).tolist()}


def _with_elements(atoms: Atoms, types: np.ndarray, elements: dict[int, str]) -> Atoms:
    """Return atoms with the element of each type. Velocities and masses go, as the file does not say their units."""
    symbols = [elements[number] for number in types.tolist()]
    return Atoms(symbols, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)


def _rows(text: str, title: str) -> list[list[str]]:
    """Return the words of each line in a data file's section, without comments."""
    # After its title, a section goes on while its lines begin with a digit or are comments.
    section = re.search(rf"(?m)^[ \t]*{title}\b.*\n((?:\s*[\d#].*\n)++)", text)
    if not section:
        return []
    rows = (line.partition("#")[0].split() for line in section[1].split("\n"))
    return [row for row in rows if len(row) > 1]


def _values_of_types(text: str, title: str) -> dict[int, str]:
    """Return a section that has a line for each atom type, such as Masses, by the type's number."""
    return {int(row[0]): row[1] for row in _rows(text, title)}


def _style(text: str) -> str:
    """Return the atom style that the comment of the Atoms section names, or else the one that its columns fit."""
    comment = re.search(r"(?m)^[ \t]*Atoms[ \t]*#[ \t]*(\w+)", text)
    named = comment[1] if comment else ""
    if named in _STYLES or named in _LIKE_MOLECULAR:
        return named
    if named in _OTHER_STYLES:
        raise InputError(f"its atom style is {named}, and gpcalc reads {', '.join(_STYLES)}")

    rows = _rows(text, "Atoms")
    types = _names_of_types(text)
    styles = []
    for name, columns in _STYLES.items():
        if rows and all(_fits(row, columns, types) for row in rows):
            styles.append(name)
    if len(styles) == 1:
        return styles[0]

    if styles:  # charge and molecular, which are equally wide, and have the type in neighbouring columns
        if all(row[1] == row[2] for row in rows):  # either reading gives the same types
            return styles[0]
        if _rows(text, "Bonds"):
            return "molecular"
        fault = f"its columns fit both {' and '.join(styles)}"
    else:
        fault = f"its columns fit none of {', '.join(_STYLES)}"
    raise InputError(
        f"the Atoms section names no style that gpcalc reads, and {fault}: name it, as in 'Atoms # charge'"
    )


def _names_of_types(text: str) -> set[str]:
    """Return every word that may stand for an atom type: its number or its label."""
    found = re.search(r"(?m)^\s*(\d+)\s+atom\s+types", text)
    count = int(found[1]) if found else 0
    numbers = {str(number) for number in range(1, count + 1)}
    return numbers | set(_values_of_types(text, "Atom Type Labels").values())


def _fits(row: list[str], columns: _Columns, types: set[str]) -> bool:
    """Whether a line of the Atoms section can have these columns."""
    if len(row) not in (columns.width, columns.width + _IMAGE_FLAGS):
        return False
    molecule = row[1 : columns.type_column]
    image_flags = row[columns.width :]
    are_whole_numbers = all(word.lstrip("+-").isdigit() for word in molecule + image_flags)
    return are_whole_numbers and row[columns.type_column] in types


def _elements_of_types(text: str) -> dict[int, str]:
    """Return the element of each atom type of a data file, from its labels or else from its masses."""
    labels = _values_of_types(text, "Atom Type Labels")
    masses = _values_of_types(text, "Masses")
    if labels and all(label in atomic_numbers for label in labels.values()):
        return labels
    if all(float(mass) == 1 for mass in masses.values()):  # none at all, or placeholders
        raise InputError(NO_ELEMENTS)
    return {number: _element_of_mass(number, mass) for number, mass in masses.items()}


def _element_of_mass(type_number: int, written: str) -> str:
    """Return the only element whose mass agrees with the digits that are written."""
    decimals = len(written.partition(".")[2])
    tolerance = max(_MASS_TOLERANCE, 0.5 * 10.0**-decimals)
    errors = abs(atomic_masses[1:] - float(written))
    if np.count_nonzero(errors <= tolerance) != 1:
        raise InputError(
            f"the mass {written} of atom type {type_number} names no one element: name them with --elements"
        )
    return chemical_symbols[1 + errors.argmin()]
