"""GROMACS's .gro. It has atoms' names for elements, any number of frames, and columns as wide as its precision."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import cache

import numpy as np
from ase import Atoms, units

from gpcalc.cli.formats.elements import GivenElements, element_of_atom, is_virtual_site
from gpcalc.errors import InputError, warn

_NUMBERS_START = 20  # after the residue's number and name, and the atom's name and number


def frames(lines: Iterator[str], given: GivenElements) -> Iterator[Atoms]:
    for _title in lines:
        count = next(lines, "").strip()
        if not count.isdigit():
            raise InputError(f"the line after the title should be a count of atoms, but is {count[:60]!r}")
        rows = list(itertools.islice(lines, int(count) + 1))
        if len(rows) < int(count) or not int(count):
            raise InputError(f"it announces {count} atoms, but {len(rows)} lines follow")
        atoms = _atoms(rows[: int(count)], given)
        if len(rows) > int(count):  # ASE writes no box for a molecule
            atoms.cell = _box(rows[-1])
            atoms.pbc = atoms.cell.lengths() > 0
        yield atoms


def _atoms(rows: list[str], given: GivenElements) -> Atoms:
    real = [row for row in rows if not is_virtual_site(row[10:15].strip(), row[5:10].strip())]
    if len(real) < len(rows):
        warn(f"{len(rows) - len(real):,} virtual sites of water are left out, since they are not atoms")
    names, residues = [row[10:15].strip() for row in real], [row[5:10].strip() for row in real]
    sizes = Counter(row[:10] for row in real)
    element = cache(lambda name, residue, alone: element_of_atom(name, residue, given, alone))
    numbers = _numbers(real)

    atoms = Atoms(list(map(element, names, residues, (sizes[row[:10]] == 1 for row in real))))
    atoms.positions = numbers[:, :3] * units.nm
    if numbers.shape[1] == 6:
        atoms.set_velocities(numbers[:, 3:] * units.nm / (1000 * units.fs))
    atoms.arrays |= {"atomtypes": np.array(names), "residuenames": np.array(residues)}
    atoms.arrays["residuenumbers"] = np.array([int(row[:5]) for row in real])
    return atoms


def _numbers(rows: list[str]) -> np.ndarray:
    """Positions, and velocities if there are any. As in GROMACS, the first decimal points tell the columns' width."""
    points = [place for place, character in enumerate(rows[0]) if character == "." and place >= _NUMBERS_START]
    width = points[1] - points[0] if len(points) in (3, 6) else 0
    starts = [_NUMBERS_START + column * width for column in range(len(points))]
    values = []
    for row in rows:
        try:
            if not width or row[_NUMBERS_START:].count(".") != len(points) or any(row[at] != "." for at in points):
                raise ValueError
            values.append([float(row[start : start + width]) for start in starts])
        except (IndexError, ValueError):
            raise InputError(f"the line {row.strip()[:70]!r} is not an atom in GROMACS's fixed columns") from None
    return np.array(values)


def _box(line: str) -> np.ndarray:
    words, box = line.split(), np.zeros(9)
    if len(words) not in (3, 9):
        raise InputError(f"the line after the atoms should be the box, but is {line.strip()[:60]!r}")
    box[[0, 4, 8, 1, 2, 3, 5, 6, 7][: len(words)]] = [float(word) for word in words]  # the diagonal comes first
    return box.reshape(3, 3) * units.nm
