"""The numbers that a relaxation optimises: a row of three for each atom, and three rows for the cell if that moves.

The atoms' rows are their positions in the first cell. The cell's are a symmetric matrix U, times a length. The cell
and all positions are stretched by exp(U), as in ASE's Fréchet filter, so the cell can neither turn nor flip over.
"""

import math

import numpy as np

from gpcalc.domain.structure import Structure

_LENGTH = 2.0  # Å; times the root of the number of atoms, it makes a solid's cell about as stiff as its atoms
_SMALL = 1e-8


class Coordinates:
    """It remembers the strain of the last `place`, to which `gradient` then refers.

    Attributes:
        first: [rows, 3]: those of the structure as it was given.
        stretches: [3]: the logarithms of the principal stretches, in ascending order.
    """

    def __init__(self, structure: Structure, with_cell: bool) -> None:
        self.with_cell = with_cell
        self.first = structure.positions
        self.stretches = np.zeros(3)
        self._first_cell = structure.cell
        self._length = _LENGTH * math.sqrt(len(structure.numbers))
        self._axes = np.eye(3)
        self._deformation = np.eye(3)
        if with_cell:
            self.first = np.concatenate([structure.positions, np.zeros((3, 3))])

    def place(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the positions and the cell."""
        if not self.with_cell:
            return rows, self._first_cell
        self.stretches, self._axes = np.linalg.eigh(rows[-3:] / self._length)
        self._deformation = (self._axes * np.exp(self.stretches)) @ self._axes.T
        return rows[:-3] @ self._deformation, self._first_cell @ self._deformation

    def gradient(self, forces: np.ndarray, virial: np.ndarray) -> np.ndarray:
        """Turn the forces, and the [3, 3] derivative with respect to a further strain, into [rows, 3]."""
        if not self.with_cell:
            return -forces
        # Along U's axes, the derivative of the exponential only multiplies each entry by sinh(d) / d.
        differences = np.maximum(abs(self.stretches[:, None] - self.stretches), _SMALL)
        along_axes = self._axes.T @ virial @ self._axes * (np.sinh(differences) / differences)
        return np.concatenate([-forces @ self._deformation, self._axes @ along_axes @ self._axes.T / self._length])
