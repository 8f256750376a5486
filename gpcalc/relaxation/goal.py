"""What a relaxation is asked for, of which structure, and what comes of it."""

from typing import Any, NamedTuple

import numpy as np

from gpcalc.domain.structure import Structure


class Goal(NamedTuple):
    """It is the same for all structures of a call."""

    fmax: float  # eV/Å
    steps: int  # at most
    with_cell: bool
    pressure: float  # eV/Å³


class Problem(NamedTuple):
    """One structure, and what holds it."""

    structure: Structure
    free: np.ndarray | None  # [atoms, 3]: which coordinates may move; None if all may
    symmetry_tolerance: float  # Å; zero if its symmetry need not be kept


class Relaxed(NamedTuple):
    """The last structure that was evaluated."""

    positions: np.ndarray
    cell: np.ndarray
    results: dict[str, Any]  # by ASE's names
    steps: int
    converged: bool
