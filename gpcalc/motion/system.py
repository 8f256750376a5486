"""What stays the same about the atoms while they move."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class Bodies(NamedTuple):
    """The constants of some atoms: all of them in the driver, and the owned ones on a rank."""

    ids: np.ndarray  # [atoms], indices in the caller's Atoms
    numbers: np.ndarray  # [atoms], atomic numbers
    masses: np.ndarray  # [atoms]
    free: np.ndarray  # [atoms, 3]: whether each coordinate may change
    groups: np.ndarray  # [atoms]: the group in which each atom's displacement is counted

    def take(self, ids: np.ndarray) -> "Bodies":
        """Select some of the atoms."""
        return Bodies(*(array.take(ids, axis=0) for array in self))


@dataclass(frozen=True)
class System:
    """The totals over all atoms, which every rank needs."""

    atoms: int
    composition: dict[int, int]  # the count of each atomic number, in ascending order
    pbc: np.ndarray  # [3]
    fixes_centre: bool  # whether the centre of mass is held still
    freedom: int  # the degrees of freedom
    free_masses: np.ndarray  # [3]: the mass that can move along each axis
    is_pinned: np.ndarray  # [3]: whether any atom is fixed along each axis

    @classmethod
    def of(cls, bodies: Bodies, pbc: np.ndarray, fixes_centre: bool) -> "System":
        """Add up the constants of all atoms."""
        counts = np.bincount(bodies.numbers)
        free_counts = bodies.free.sum(axis=0)
        freedom = int(free_counts.sum())
        if fixes_centre:  # along an axis on which nothing moves, this takes no more freedom away
            freedom -= int(np.count_nonzero(free_counts))
        return cls(
            atoms=len(bodies.ids),
            composition={number: int(count) for number, count in enumerate(counts) if count > 0},
            pbc=pbc.copy(),
            fixes_centre=fixes_centre,
            freedom=freedom,
            free_masses=np.array([bodies.masses[is_free].sum() for is_free in bodies.free.T]),
            is_pinned=free_counts < len(bodies.ids),
        )
