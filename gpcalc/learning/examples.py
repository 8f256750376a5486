"""A structure with its labels, and what a model gives for it."""

from typing import NamedTuple

import numpy as np

from gpcalc.domain.structure import Structure


class Values(NamedTuple):
    """Labels, a model's results, or the derivatives of a loss with respect to those."""

    energy: float  # eV
    forces: np.ndarray  # [atoms, 3], eV/Å
    stress: np.ndarray | None  # [6], eV/Å³, as in ASE


class Weights(NamedTuple):
    """How much each kind of label counts."""

    energy: float = 1.0
    forces: float = 1.0
    stress: float = 1.0


class Example(NamedTuple):
    """One frame of the user's data."""

    name: str  # for messages, as in "frame 7 of data.xyz"
    structure: Structure
    labels: Values
    weights: Weights = Weights()

    @property
    def atoms(self) -> int:
        return len(self.structure.numbers)
