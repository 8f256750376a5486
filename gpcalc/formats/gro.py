"""GROMACS's .gro files, which have atoms' names in place of elements, and may have any number of frames.

A frame is a title, the count of atoms, a line for each atom, and the box. An atom's line has fixed columns:

    0-4    the residue's number
    5-9    the residue's name
    10-14  the atom's name
    15-19  the atom's number
    20-    the position in nm, and perhaps the velocity in nm/ps, in columns as wide as their precision needs
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np
from ase import Atoms, units

from gpcalc.errors import InputError, warn
from gpcalc.formats.elements import GivenElements, element_of_atom, is_virtual_site

_RESIDUE_NUMBER = slice(0, 5)
_RESIDUE_NAME = slice(5, 10)
_RESIDUE = slice(0, 10)  # its number and its name together
_ATOM_NAME = slice(10, 15)
_NUMBERS_START = 20
# Where the numbers of the box's line go in the flattened cell. The diagonal comes first, and may be all there is.
_BOX_ORDER = [0, 4, 8, 1, 2, 3, 5, 6, 7]


def frames(lines: Iterator[str], given: GivenElements) -> Iterator[Atoms]:
    """Yield every frame of a file."""
    for _title in lines:
        text = next(lines, "").strip()
        if not text.isdigit():
            raise InputError(f"the line after the title should be a count of atoms, but is {text[:60]!r}")
        count = int(text)
        rows = list(itertools.islice(lines, count + 1))
        if count == 0 or len(rows) < count:
            raise InputError(f"it announces {text} atoms, but {len(rows)} lines follow")
        atoms = _atoms(rows[:count], given)
        if len(rows) > count:  # ASE writes no box for a molecule
            atoms.cell = _box(rows[count])
            atoms.pbc = atoms.cell.lengths() > 0
        yield atoms


def _atoms(all_rows: list[str], given: GivenElements) -> Atoms:
    """Return the atoms of one frame, with no cell yet."""
    rows = [row for row in all_rows if not is_virtual_site(row[_ATOM_NAME].strip(), row[_RESIDUE_NAME].strip())]
    if len(rows) < len(all_rows):
        warn(f"{len(all_rows) - len(rows):,} virtual sites of water are left out, since they are not atoms")
    names = [row[_ATOM_NAME].strip() for row in rows]
    residues = [row[_RESIDUE_NAME].strip() for row in rows]
    residue_sizes = Counter(row[_RESIDUE] for row in rows)
    numbers = _numbers(rows)

    @cache
    def element(name: str, residue: str, *, alone: bool) -> str:
        return element_of_atom(name, residue, given, alone=alone)

    symbols = []
    for row, name, residue in zip(rows, names, residues, strict=True):
        symbols.append(element(name, residue, alone=residue_sizes[row[_RESIDUE]] == 1))
    atoms = Atoms(symbols)
    atoms.positions = numbers[:, :3] * units.nm
    if numbers.shape[1] == 6:
        atoms.set_velocities(numbers[:, 3:] * units.nm / (1000 * units.fs))
    atoms.arrays["atomtypes"] = np.array(names)
    atoms.arrays["residuenames"] = np.array(residues)
    atoms.arrays["residuenumbers"] = np.array([int(row[_RESIDUE_NUMBER]) for row in rows])
    return atoms


def _numbers(rows: list[str]) -> np.ndarray:
    """Return [atoms, 3] positions, or [atoms, 6] positions and velocities.

    As in GROMACS, the distance between the first two decimal points is the width of every column.
    """
    points = [place for place in range(_NUMBERS_START, len(rows[0])) if rows[0][place] == "."]
    if len(points) not in (3, 6):
        raise _not_an_atom(rows[0])
    width = points[1] - points[0]
    starts = [_NUMBERS_START + column * width for column in range(len(points))]
    values = []
    for row in rows:
        has_as_many_points = row.count(".", _NUMBERS_START) == len(points)
        if not has_as_many_points or not all(row.startswith(".", place) for place in points):
            raise _not_an_atom(row)
        try:
            values.append([float(row[start : start + width]) for start in starts])
        except ValueError:
            raise _not_an_atom(row) from None
    return np.array(values)


def _not_an_atom(row: str) -> InputError:
    return InputError(f"the line {row.strip()[:70]!r} is not an atom in GROMACS's fixed columns")


def _box(line: str) -> np.ndarray:
    """Return the cell, [3, 3] in Å, from the last line of a frame."""
    words = line.split()
    if len(words) not in (3, 9):
        raise InputError(f"the line after the atoms should be the box, but is {line.strip()[:60]!r}")
    box = np.zeros(9)
    box[_BOX_ORDER[: len(words)]] = [float(word) for word in words]
    return box.reshape(3, 3) * units.nm
