"""Boxes in fractional coordinates: which atoms, and which of their images, can reach a rank's atoms.

A box is an array of shape [2, 3]: its low corner, then its high corner. An image of an atom at `fractional` lies at
`fractional + shift`, where the shift is three whole numbers, and is zero in open directions.
"""

import numpy as np

from gpcalc.domain.lattice import Lattice

EMPTY_BOX = np.array([[1.0, 1.0, 1.0], [-1.0, -1.0, -1.0]])  # the low corner is above the high one
_ROUNDING_MARGIN = 1e-6  # Å


def reach_box(lattice: Lattice, fractional: np.ndarray, reach: float) -> np.ndarray:
    """Return a box that holds every point within `reach` Å of these atoms. With no atoms, it holds no point."""
    if len(fractional) == 0:
        return EMPTY_BOX.copy()
    margin = (reach + _ROUNDING_MARGIN) / lattice.heights
    return np.array([fractional.min(axis=0) - margin, fractional.max(axis=0) + margin])


def _shifts_between(lattice: Lattice, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the shifts from `low` to `high` on each axis. Return the first of them, and how many there are.

    All four arrays have shape [..., 3]. On an open axis the only shift is zero, so the count is one or none.
    """
    first = np.ceil(low)
    last = np.floor(high)
    first = np.where(lattice.pbc, first, np.maximum(first, 0))
    last = np.where(lattice.pbc, last, np.minimum(last, 0))
    counts = np.maximum(last - first + 1, 0).astype(np.int64)
    return first, counts


def _shifts_into(lattice: Lattice, fractional: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Find the shifts that take each atom into the box, in the form that `_shifts_between` returns."""
    low, high = box
    return _shifts_between(lattice, low - fractional, high - fractional)


def atoms_near(lattice: Lattice, fractional: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """For each of the boxes, of shape [ranks, 2, 3], list the indices of the atoms that have an image in it."""
    no_atoms = np.empty(0, np.int64)
    if len(fractional) == 0:
        return [no_atoms] * len(boxes)

    # With many ranks most boxes are far away. Those are ruled out together, by the atoms' own bounding box.
    least_shifts = boxes[:, 0] - fractional.max(axis=0)
    greatest_shifts = boxes[:, 1] - fractional.min(axis=0)
    _, counts_by_box = _shifts_between(lattice, least_shifts, greatest_shifts)

    found = [no_atoms] * len(boxes)
    for rank in np.flatnonzero(counts_by_box.all(axis=1)):
        _, counts = _shifts_into(lattice, fractional, boxes[rank])
        found[rank] = np.flatnonzero(counts.all(axis=1))
    return found


def images_in(lattice: Lattice, fractional: np.ndarray, box: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """List every image in the box, sorted by atom. Return their atoms, [images], and their shifts, [images, 3]."""
    first_shifts, counts = _shifts_into(lattice, fractional, box)
    images_per_atom = counts.prod(axis=1)
    atoms = np.repeat(np.arange(len(fractional)), images_per_atom)

    # Number each atom's images 0, 1, 2, ... Such a number is then read as three digits, one for each axis, where the
    # base of a digit is the count of shifts on its axis. The digit is how far the shift lies beyond the first.
    first_image_of_atom = np.cumsum(images_per_atom) - images_per_atom
    serial_numbers = np.arange(len(atoms)) - np.repeat(first_image_of_atom, images_per_atom)
    shifts = first_shifts[atoms]
    for axis in range(3):
        serial_numbers, digits = np.divmod(serial_numbers, counts[atoms, axis])
        shifts[:, axis] += digits
    return atoms, shifts
