"""The driver's record of a rebuild: who owns what, and whether the neighbour lists still hold."""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpcalc.domain.lattice import Lattice, transform
from gpcalc.domain.partition import emptiest_origin, partition_by_index, partition_in_space
from gpcalc.domain.region import images_in, reach_box
from gpcalc.domain.structure import Structure, check_density

# Ranks undo an atom's wrapping by rounding its fractional displacement. Near one half, they might round the other way.
_SURELY_NEAREST = 0.499


@dataclass(frozen=True, eq=False)
class Layout:
    """With this alone, a new pool rebuilds exactly the lists that a lost one had."""

    reference: Structure
    lattice: Lattice
    origin: np.ndarray  # [3], fractional: where periodic directions are cut open
    owned: list[np.ndarray]  # for each rank, indices of its atoms
    weighted: bool

    @classmethod
    def plan(
        cls, structure: Structure, cutoff: float, ranks: int, partition: str, weights: np.ndarray | None = None
    ) -> "Layout":
        lattice = Lattice.from_cell(structure.cell, structure.pbc)
        fractional = lattice.fractional(structure.positions)
        if len(fractional):
            extents = np.ptp(fractional[:, ~lattice.pbc], axis=0)
            check_density(len(fractional), lattice.basis[lattice.pbc], extents, cutoff)
        origin = emptiest_origin(lattice, fractional)
        if partition == "index" or ranks == 1:
            owned = partition_by_index(len(fractional), ranks, weights)
        else:
            points = transform(lattice.wrap(fractional, origin), np.diag(lattice.heights))
            owned = partition_in_space(points, ranks, weights)
        return cls(copy.deepcopy(replace(structure, info={})), lattice, origin, owned, weights is not None)

    def holds_for(self, structure: Structure, cutoff: float, skin: float) -> bool:
        """Whether every pair now within the cutoff was within cutoff + skin at the rebuild."""
        reference = self.reference
        if skin == 0 or not np.array_equal(structure.numbers, reference.numbers):
            return False
        if not np.array_equal(structure.pbc, reference.pbc):
            return False
        same_cell = np.array_equal(structure.cell, reference.cell)
        if same_cell:
            longest = _longest(structure.positions - reference.positions)
            if longest < _SURELY_NEAREST * self.lattice.heights[reference.pbc].min(initial=np.inf):  # nothing wrapped
                return 2 * longest < skin

        # A deformation shortens no distance by more than its least singular value. The rest of each
        # atom's motion, lattice vectors aside, uses up the skin as usual.
        lattice = self.lattice.deformed(structure.cell)
        stretches = np.linalg.svd(self.lattice.inverse @ lattice.basis, compute_uv=False)
        slack = stretches[-1] * (cutoff + skin) - cutoff
        if slack <= 0 or stretches[0] > 1.2:  # after much expansion a list holds, but is needlessly long
            return False
        moved = lattice.fractional(structure.positions) - self._fractional
        moved -= lattice.wraps_since(moved, np.zeros(3))
        if (abs(moved[:, reference.pbc]) > _SURELY_NEAREST).any():
            return False
        return 2 * _longest(lattice.cartesian(moved)) < slack

    @cached_property
    def _fractional(self) -> np.ndarray:
        return self.lattice.fractional(self.reference.positions)

    def ghosts_of(self, rank: int, reach: float) -> np.ndarray:
        """The atoms of other ranks that had an image within `reach` of one of its own. It is for pictures."""
        from scipy.spatial import cKDTree  # slow to import, and a step does not need it here

        lattice, own = self.lattice, self.owned[rank]
        wrapped = lattice.wrap(self._fractional, self.origin)
        atoms, shifts = images_in(lattice, wrapped, reach_box(lattice, wrapped[own], reach))
        images = lattice.cartesian(wrapped[atoms] + shifts)
        distances, _ = cKDTree(lattice.cartesian(wrapped[own])).query(images, distance_upper_bound=reach)
        return np.setdiff1d(atoms[np.isfinite(distances)], own)

    def to_caller_order(self, rows_by_rank: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(rows_by_rank).take(self._places, axis=0)

    @cached_property
    def _places(self) -> np.ndarray:
        places = np.empty(len(self.reference.numbers), np.intp)
        places[np.concatenate(self.owned)] = np.arange(len(places))
        return places


def _longest(vectors: np.ndarray) -> float:
    return float(np.sqrt(np.einsum("ij,ij->i", vectors, vectors).max(initial=0)))
