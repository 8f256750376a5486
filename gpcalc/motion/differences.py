"""The difference between a student's forces and its teacher's, and the row of numbers that a run records of it."""

import math
from typing import NamedTuple

import numpy as np

# The columns of a row.
STEP = 0
RMS = 1  # eV/Å, over all components
LARGEST = 2  # eV/Å, the length of one atom's difference
CONSERVED_ENERGY = 3  # eV
COLUMNS = 4


class Alarm(NamedTuple):
    """Says which differences somebody must hear of."""

    limits: np.ndarray  # [atomic number], eV/Å
    first_step: int  # earlier ones raise no alarm

    def suspects(self, step: int, numbers: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Return the places of the atoms whose differences, of these lengths, are too large."""
        return np.flatnonzero((lengths > self.limits[numbers]) & (step >= self.first_step))


def lengths_of(differences: np.ndarray) -> np.ndarray:
    """Turn [atoms, 3] into [atoms]."""
    return np.sqrt(np.einsum("ij,ij->i", differences, differences))


def row(step: int, squares: float, largest: float, atoms: int, conserved_energy: float) -> np.ndarray:
    """`squares` is the sum of all atoms' squared lengths."""
    return np.array([step, math.sqrt(squares / (3 * atoms)), largest, conserved_energy])
