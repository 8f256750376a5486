"""A cell in the form that suits domains: short periodic vectors, and unit normals for open directions.

A user's cell may be very skewed, and its vectors may be zero in directions that are open (not periodic). A `Lattice`
describes the same periodicity by three vectors that are always independent and nearly orthogonal, so the code that
uses it has no special cases. Fractional coordinates are coordinates in those three vectors, not in the user's.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

_ROWS_PER_PRODUCT = 8192

# Subtracting a vector shortens another if their overlap is above one half. At exactly one half, rounding errors could
# move a vector back and forth for ever, so there is a margin.
_OVERLAP_WORTH_REMOVING = 0.501


def transform(points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `points @ matrix`, for points of shape [count, 3] and a matrix of shape [3, 3].

    The product is taken in pieces that are too small to wake BLAS's threads, which would spin on the ranks' cores.
    """
    if len(points) <= _ROWS_PER_PRODUCT:
        return points @ matrix
    result = np.empty(points.shape)
    for start in range(0, len(points), _ROWS_PER_PRODUCT):
        rows = slice(start, start + _ROWS_PER_PRODUCT)
        np.matmul(points[rows], matrix, out=result[rows])
    return result


def _reduction(vectors: np.ndarray) -> np.ndarray:
    """Return a matrix of whole numbers such that the rows of `matrix @ vectors` are short and nearly orthogonal.

    There may be up to three vectors. Each in turn is shortened by a whole multiple of another, or of the sum or the
    difference of the other two, until none gets shorter. No such step changes the lattice that they span.
    """
    combination = np.eye(len(vectors))
    improved = len(vectors) > 1
    while improved:
        improved = False
        for index in range(len(vectors)):
            others = np.delete(combination, index, axis=0)
            steps = list(others)
            if len(others) == 2:
                steps.append(others[0] + others[1])
                steps.append(others[0] - others[1])
            for step in steps:
                along = step @ vectors
                overlap = combination[index] @ vectors @ along / (along @ along)
                if abs(overlap) > _OVERLAP_WORTH_REMOVING:
                    combination[index] -= round(overlap) * step
                    improved = True
    return combination


@dataclass(frozen=True)
class Lattice:
    """Three independent vectors: a lattice vector for each periodic direction, and a unit vector for each open one.

    Along an open direction a fractional coordinate is therefore a distance in Å.
    """

    basis: np.ndarray  # [3, 3], Å, one vector per row
    pbc: np.ndarray  # [3]: whether each direction is periodic
    combination: np.ndarray  # [3, 3], whole numbers: the periodic rows of `basis` are those of combination @ cell

    @classmethod
    def from_cell(cls, cell: np.ndarray, pbc: np.ndarray) -> "Lattice":
        """Choose the vectors for a cell of shape [3, 3]. The cell's vectors in open directions are ignored."""
        combination = np.zeros((3, 3))
        combination[np.ix_(pbc, pbc)] = _reduction(cell[pbc])
        basis = combination @ cell
        if pbc.any():
            # The last singular vectors are unit vectors at right angles to the periodic ones and to each other.
            _, _, singular_vectors = np.linalg.svd(basis)
            basis[~pbc] = singular_vectors[pbc.sum() :]
        else:
            basis = np.eye(3)
        return cls(basis=basis, pbc=pbc.copy(), combination=combination)

    def deformed(self, cell: np.ndarray) -> "Lattice":
        """Make the same choice of vectors for a cell that has changed.

        The vectors of open directions stay as they are, so the result may be singular if the cell has turned.
        """
        basis = np.where(self.pbc[:, None], self.combination @ cell, self.basis)
        return Lattice(basis=basis, pbc=self.pbc, combination=self.combination)

    @cached_property
    def inverse(self) -> np.ndarray:
        """The inverse of `basis`, in 1/Å."""
        return np.linalg.inv(self.basis)

    @cached_property
    def heights(self) -> np.ndarray:
        """The distance between each of the three pairs of opposite faces, in Å."""
        return 1 / np.linalg.norm(self.inverse, axis=0)

    def fractional(self, positions: np.ndarray) -> np.ndarray:
        """Turn positions of shape [atoms, 3], in Å, into fractional coordinates."""
        return transform(positions, self.inverse)

    def cartesian(self, fractional: np.ndarray) -> np.ndarray:
        """Turn fractional coordinates of shape [atoms, 3] into positions in Å."""
        return transform(fractional, self.basis)

    def wrap(self, fractional: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return the fractional coordinates of each atom's image that lies between `origin` and `origin + 1`."""
        wrapped = fractional.copy()
        for axis in np.flatnonzero(self.pbc):  # NumPy broadcasts slowly along an axis of three
            wrapped[:, axis] -= np.floor(fractional[:, axis] - origin[axis])
        return wrapped

    def wraps_since(self, fractional: np.ndarray, earlier: np.ndarray) -> np.ndarray:
        """Count the whole lattice vectors that separate each atom from its image nearest to `earlier`.

        The result has shape [atoms, 3], and is zero in open directions.
        """
        wraps = np.rint(fractional - earlier)
        wraps[:, ~self.pbc] = 0
        return wraps
