"""The arrays that define a calculation, and the checks that refuse a structure which no model could compute."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np

from gpcalc.errors import InputError

MAX_NEIGHBOURS = 2000  # within the cutoff; diamond has 160 within 6 Å
MAX_COORDINATE = 1e9  # Å; beyond it float64 no longer resolves 1e-7 Å
_DENSITY_HINT = f"the limit is {MAX_NEIGHBOURS:,}. Is the density right, and are the units Å rather than nm?"

SAME_POINT = 1e-6  # Å; atoms that are closer than this coincide
_ZERO_LENGTH = 1e-12  # Å; a shorter cell vector counts as zero
_FLAT_CELL = 1e-12  # a cell is flat if its volume is below this share of the product of its vectors' lengths
_DEPENDENT = 1e-9  # unit vectors are linearly dependent if their least singular value is below this


@dataclass(frozen=True)
class Structure:
    """What gpcalc needs of an ASE `Atoms`, as plain arrays."""

    numbers: np.ndarray  # [atoms], atomic numbers
    positions: np.ndarray  # [atoms, 3], Å
    cell: np.ndarray  # [3, 3], Å, one vector per row
    pbc: np.ndarray  # [3]: whether each direction is periodic
    info: dict[str, Any] = field(default_factory=dict)  # entries of atoms.info, such as the charge

    @property
    def volume(self) -> float:
        """The cell's volume in Å³, or zero if the cell does not span three dimensions."""
        return cell_volume(self.cell)

    def composition(self) -> dict[int, int]:
        """Count the atoms of each element that is present, by atomic number."""
        counts = np.bincount(self.numbers)
        return {number: int(count) for number, count in enumerate(counts) if count > 0}


def cell_volume(cell: np.ndarray) -> float:
    """Return a cell's volume in Å³, or zero if it does not span three dimensions."""
    (ax, ay, az), (bx, by, bz), (cx, cy, cz) = vectors = cell.tolist()  # NumPy is slow for nine numbers
    volume = abs(ax * (by * cz - bz * cy) + ay * (bz * cx - bx * cz) + az * (bx * cy - by * cx))
    if volume > _FLAT_CELL * math.prod(math.hypot(*vector) for vector in vectors):
        return volume
    return 0.0


def list_briefly(items: Iterable[object], most: int = 6) -> str:
    """Name the first few items for an error message, as in "0, 1, 2, 3, 4, 5 and 94 more"."""
    items = list(items)
    shown = ", ".join(str(item) for item in items[:most])
    if len(items) <= most:
        return shown
    return f"{shown} and {len(items) - most:,} more"


def check_geometry(structure: Structure) -> None:
    """Raise an InputError unless the positions and the cell are finite, and the periodic vectors independent."""
    _check_coordinates(structure.positions, "the position of atom")
    _check_cell(tuple(structure.cell.ravel().tolist()), tuple(structure.pbc.tolist()))


@lru_cache(maxsize=1)  # most steps have the cell of the step before
def _check_cell(components: tuple[float, ...], pbc: tuple[bool, ...]) -> None:
    cell = np.reshape(components, (3, 3))
    _check_coordinates(cell, "cell vector")

    directions = []
    for axis in np.flatnonzero(pbc):
        vector = cell[axis]
        length = np.linalg.norm(vector)
        if length < _ZERO_LENGTH:
            raise InputError(f"cell vector {axis} is zero, but that direction is periodic: set the cell or pbc")
        directions.append(vector / length)
        if np.linalg.svd(directions, compute_uv=False).min() < _DEPENDENT:
            raise InputError(f"periodic cell vector {axis} is linearly dependent on the periodic ones before it")


def _check_coordinates(rows: np.ndarray, row_name: str) -> None:
    """Raise an InputError if any of [count, 3] rows holds a NaN, an infinity or a runaway value."""
    # A comparison with NaN is false, so one test catches all three.
    if rows.size == 0 or (rows.max() < MAX_COORDINATE and rows.min() > -MAX_COORDINATE):
        return
    is_usable = (abs(rows) < MAX_COORDINATE).all(axis=1)
    bad_rows = np.flatnonzero(~is_usable)
    raise InputError(f"{row_name} {list_briefly(bad_rows)} is NaN, infinite or beyond 1e9 Å: {rows[bad_rows[0]]}")


def check_apart(distance: float, first: int, second: int) -> None:
    """Raise an InputError if the atoms `first` and `second`, which are `distance` Å apart, coincide."""
    if distance < SAME_POINT:
        lower, higher = sorted((first, second))
        raise InputError(f"atoms {lower} and {higher} are at the same point, or a lattice vector apart")


def check_neighbours(counts: np.ndarray, atoms: np.ndarray, cutoff: float) -> None:
    """Raise an InputError if an atom has too many neighbours. Atom `atoms[i]` has `counts[i]` within the cutoff."""
    if counts.max() > MAX_NEIGHBOURS:
        raise InputError(
            f"atom {atoms[counts.argmax()]} has {counts.max():,} neighbours within {cutoff:g} Å; {_DENSITY_HINT}"
        )


def check_density(atoms: int, periodic_vectors: np.ndarray, open_extents: np.ndarray, cutoff: float) -> None:
    """Raise an InputError for a collapsed structure, before anything runs out of memory by listing its images.

    The number of an atom's neighbours is estimated in two ways, and the larger estimate counts.

    Args:
        atoms: The number of atoms.
        periodic_vectors: The periodic rows of a `Lattice`'s basis, which are short and nearly orthogonal, in Å.
        open_extents: For each open direction, the distance from the first atom to the last, in Å.
        cutoff: The model's cutoff, in Å.
    """
    # The measure of a ball in 0, 1, 2 and 3 dimensions: a point, a length, an area and a volume.
    ball_volume = 4 / 3 * math.pi * cutoff**3
    ball_measures = [1, 2 * cutoff, math.pi * cutoff**2, ball_volume]

    # The first estimate counts an atom's own images. One tiny vector makes many of those, even if the cell's volume
    # is large. So they are counted on the line of the shortest vector, in the plane of the shortest two, and in space.
    shortest_first = periodic_vectors[np.argsort(np.linalg.norm(periodic_vectors, axis=1))]
    own_images = 0.0
    for dimensions in range(len(shortest_first) + 1):
        cell_measure = _spanned_measure(shortest_first[:dimensions])
        own_images = max(own_images, ball_measures[dimensions] / cell_measure)

    # The second estimate spreads the atoms evenly over all the space that they reach.
    reached_volume = _spanned_measure(shortest_first) * np.prod(open_extents + 2 * cutoff)
    at_mean_density = atoms * ball_volume / reached_volume

    neighbours = max(own_images, at_mean_density)
    if neighbours > MAX_NEIGHBOURS:
        raise InputError(f"atoms have about {neighbours:,.0f} neighbours or more within {cutoff:g} Å; {_DENSITY_HINT}")


def _spanned_measure(vectors: np.ndarray) -> float:
    """Return the length of one vector, the area that two span, or the volume that three span. For none it is one."""
    return math.sqrt(np.linalg.det(vectors @ vectors.T))
