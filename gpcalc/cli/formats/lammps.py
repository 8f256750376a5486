"""LAMMPS files number their atom types. ASE would take types 1, 2 and 3 for H, He and Li."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_numbers, chemical_symbols

from gpcalc.cli.formats.elements import NO_ELEMENTS, GivenElements
from gpcalc.errors import InputError, warn

# For each atom style, the number of columns without image flags, and which of them is the type.
_STYLES = {"atomic": (5, 1), "charge": (6, 1), "molecular": (6, 2), "full": (7, 2)}
_OTHER_STYLES = ("body", "dipole", "ellipsoid", "hybrid", "line", "peri", "sphere", "spin", "template", "tri")
_STATED_UNITS = re.compile(r"(?:\A.*\bunits *= *|ITEM: UNITS\s+)(lj|si|cgs|electron|micro|nano)\b")  # none has Å
_BOX_WORD = re.compile(r"[pfsm]{2}|xy|xz|yz|abc|origin")
_MASS_TOLERANCE = 0.015  # covers older tables of weights, and tells a united CH₂ (14.027) from nitrogen


def is_data_file(head: str) -> bool:
    return bool(re.search(r"(?m)^\s*\d+\s+atoms\b", head) and re.search(r"(?m)^[^#]*\b(xlo\s+xhi|avec)\b", head))


def is_dump(head: str) -> bool:
    return head.lstrip().startswith("ITEM:")


def tidy_dump_line(line: str) -> str:
    """ASE would guess elements from a column of masses, and older releases then forget the types."""
    if line.startswith("ITEM: BOX BOUNDS") and not all(map(_BOX_WORD.fullmatch, line.split()[3:])):
        raise InputError(f"the line {line.strip()[:60]!r} does not say which directions are periodic")
    return re.sub(r"\bmass\b", "ignored", line) if line.startswith("ITEM: ATOMS") else line


def _rows(text: str, title: str) -> list[list[str]]:
    """The words of a section's lines."""
    found = re.search(rf"(?m)^[ \t]*{title}\b.*\n((?:\s*[\d#].*\n)++)", text)
    rows = (line.partition("#")[0].split() for line in (found[1].splitlines() if found else ()))
    return [row for row in rows if len(row) > 1]


def _section(text: str, title: str) -> dict[int, str]:
    return {int(row[0]): row[1] for row in _rows(text, title)}


def _style(text: str) -> str:
    """That of the Atoms section's comment, or else the one that its columns fit."""
    comment = re.search(r"(?m)^[ \t]*Atoms[ \t]*#[ \t]*(\w+)", text)
    if comment and comment[1] in (*_STYLES, "angle", "bond"):
        return comment[1]
    if comment and comment[1] in _OTHER_STYLES:
        raise InputError(f"its atom style is {comment[1]}, and gpcalc reads {', '.join(_STYLES)}")
    rows, count = _rows(text, "Atoms"), re.search(r"(?m)^\s*(\d+)\s+atom\s+types", text)
    types = {*map(str, range(1, 1 + int(count[1] if count else 0))), *_section(text, "Atom Type Labels").values()}

    def fits(row: list[str], width: int, type_column: int) -> bool:
        whole_numbers = row[1:type_column] + row[width:]  # a molecule, and image flags
        shaped = len(row) in (width, width + 3) and all(word.lstrip("+-").isdigit() for word in whole_numbers)
        return shaped and row[type_column] in types

    styles = [name for name, layout in _STYLES.items() if rows and all(fits(row, *layout) for row in rows)]
    if len(styles) == 1 or (styles and all(row[1] == row[2] for row in rows)):
        return styles[0]
    if styles and _rows(text, "Bonds"):
        return "molecular"
    fault = (
        f"its columns fit both {' and '.join(styles)}" if styles else f"its columns fit none of {', '.join(_STYLES)}"
    )
    raise InputError(
        f"the Atoms section names no style that gpcalc reads, and {fault}: name it, as in 'Atoms # charge'"
    )


def _by_mass(number: int, written: str) -> str:
    """To the digits that are written."""
    tolerance = max(_MASS_TOLERANCE, 0.5 * 10.0 ** -len(written.partition(".")[2]))
    errors = abs(atomic_masses[1:] - float(written))
    if np.count_nonzero(errors <= tolerance) != 1:
        raise InputError(f"the mass {written} of atom type {number} names no one element: name them with --elements")
    return chemical_symbols[1 + errors.argmin()]


def _elements_of_types(text: str) -> dict[int, str]:
    labels, masses = _section(text, "Atom Type Labels"), _section(text, "Masses")
    if labels and all(label in atomic_numbers for label in labels.values()):
        return labels
    if all(float(mass) == 1 for mass in masses.values()):  # none at all, or placeholders
        raise InputError(NO_ELEMENTS)
    return {number: _by_mass(number, mass) for number, mass in masses.items()}


def _renamed(atoms: Atoms, types: np.ndarray, names: dict[int, str]) -> Atoms:
    """Velocities and masses go: the file does not say which units it is in."""
    symbols = [names[number] for number in types.tolist()]
    return Atoms(symbols, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)


def _check_units(path: Path) -> None:
    """write_data names them in the title, and a dump may name them in its first lines."""
    with path.open(errors="replace") as file:
        stated = _STATED_UNITS.search("".join(itertools.islice(file, 6)))
    if stated:
        raise InputError(
            f"it says that it is in {stated[1]} units, whose lengths are not Å: write it in metal or real units, "
            "or remove that statement if it is wrong"
        )


def frames(path: Path, kind: str, given: GivenElements) -> Iterator[Atoms]:
    _check_units(path)
    if kind == "lammps-data":
        text = path.read_text(errors="replace").partition("\n")[2]  # the title may say anything
        names = {} if given.of_types else _elements_of_types(text)
        atoms = ase.io.read(path, format=kind, atom_style=_style(text))
        assert isinstance(atoms, Atoms)
        types = atoms.arrays["type"]
        if not types.any():  # the atoms are given by their labels
            yield Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)
            return
        yield _renamed(atoms, types, names or {n: given.of_type(n) for n in np.unique(types).tolist()})
        return
    with path.open(errors="replace") as file:
        columns = next((line.split() for line in file if line.startswith("ITEM: ATOMS")), [])
    for atoms in ase.io.iread(str(path), ":", format=kind):
        if "element" in columns and not (given.of_types and "type" in atoms.arrays):
            if set(atoms.symbols) == {"C"} and len(np.unique(atoms.arrays.get("type", ()))) > 1:
                warn("every atom type is carbon, as LAMMPS writes when it is given no elements; --elements names them")
            names = {number: chemical_symbols[number] for number in np.unique(atoms.numbers).tolist()}
            yield _renamed(atoms, atoms.numbers, names)
        else:
            types = atoms.arrays.get("type", atoms.numbers)
            yield _renamed(atoms, types, {n: given.of_type(n) for n in np.unique(types).tolist()})
