"""The driver's record of a rebuild: who owns what, and whether the neighbour lists still hold.

At a rebuild the ranks list every pair of atoms within cutoff + skin. On each later step they look only at those pairs,
which is right as long as no other pair has come within the cutoff. The driver never sees the lists. It decides from
the positions alone, by comparing them with those at the rebuild.

In a fixed cell the rule is the usual one. Two atoms that each move by at most u come closer by at most 2u, so the lists
hold while

    2u < skin.

If the cell has been deformed by a matrix F, then each atom's motion is split into the part that follows the cell, whole
lattice vectors (which change nothing), and a rest of length at most u. F shortens no distance by more than its least
singular value σ. A pair that was not listed is then still at least σ (cutoff + skin) − 2u apart, so the lists hold
while

    2u < σ (cutoff + skin) − cutoff.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from gpcalc.domain.lattice import Lattice, transform
from gpcalc.domain.partition import emptiest_origin, partition_by_index, partition_in_space
from gpcalc.domain.region import images_in, reach_box
from gpcalc.domain.structure import Structure, check_density

# Ranks undo an atom's wrapping by rounding its fractional displacement. Near one half, they might round the other way.
SURELY_NEAREST = 0.499

# Once the cell is stretched by this factor the lists may still hold, but they are needlessly long.
_MOST_STRETCH = 1.2


@dataclass(frozen=True, eq=False)
class Layout:
    """The structure as it was at a rebuild, and the atoms that each rank was given.

    Ranks keep nothing that cannot be made again from this. If they are lost, new ones rebuild exactly the same lists.
    """

    reference: Structure  # a copy of the structure at the rebuild, without its `info`
    lattice: Lattice  # of the reference's cell
    origin: np.ndarray  # [3], fractional: where the periodic directions are cut open
    owned: list[np.ndarray]  # for each rank, the indices of its atoms in the structure, ascending
    weighted: bool  # whether the ranks got even shares of the atoms' weights, rather than even numbers of atoms

    @cached_property
    def composition(self) -> dict[int, int]:
        return self.reference.composition()

    @classmethod
    def plan(
        cls, structure: Structure, cutoff: float, ranks: int, partition: str, weights: np.ndarray | None = None
    ) -> "Layout":
        """Divide a structure's atoms among the ranks.

        Args:
            structure: The structure to divide.
            cutoff: The model's cutoff, in Å.
            ranks: The number of ranks.
            partition: "spatial" gives each rank a compact region, and "index" a run of consecutive atoms.
            weights: The cost of each atom, of shape [atoms]. By default all cost the same.

        Raises:
            InputError: If the structure is too dense to be searched.
        """
        lattice = Lattice.from_cell(structure.cell, structure.pbc)
        fractional = lattice.fractional(structure.positions)
        atoms = len(fractional)
        if atoms > 0:
            open_extents = np.ptp(fractional[:, ~lattice.pbc], axis=0)
            check_density(atoms, lattice.basis[lattice.pbc], open_extents, cutoff)

        origin = emptiest_origin(lattice, fractional)
        if partition == "index" or ranks == 1:
            owned = partition_by_index(atoms, ranks, weights)
        else:
            # Scaled by the heights, coordinates are distances from the cell's faces. Cuts are then parallel to those.
            points = transform(lattice.wrap(fractional, origin), np.diag(lattice.heights))
            owned = partition_in_space(points, ranks, weights)
        return cls(
            reference=copy.deepcopy(replace(structure, info={})),
            lattice=lattice,
            origin=origin,
            owned=owned,
            weighted=weights is not None,
        )

    @classmethod
    def with_owners(cls, structure: Structure, owners: np.ndarray, ranks: int, weighted: bool) -> "Layout":
        """Make the layout in which each atom has the rank that `owners` gives. The structure is not copied."""
        lattice = Lattice.from_cell(structure.cell, structure.pbc)
        origin = emptiest_origin(lattice, lattice.fractional(structure.positions))
        ends = np.cumsum(np.bincount(owners, minlength=ranks))
        return cls(structure, lattice, origin, np.split(np.argsort(owners, kind="stable"), ends[:-1]), weighted)

    @cached_property
    def owners(self) -> np.ndarray:
        """The rank of each atom, as int32."""
        return self.to_caller_order([np.full(len(ids), rank, np.int32) for rank, ids in enumerate(self.owned)])

    def holds_for(self, structure: Structure, cutoff: float, skin: float) -> bool:
        """Say whether every pair of atoms now within the cutoff was surely within cutoff + skin at the rebuild."""
        reference = self.reference
        if skin == 0:
            return False
        if not np.array_equal(structure.numbers, reference.numbers):
            return False
        if structure.pbc.tolist() != reference.pbc.tolist():
            return False

        # The common case needs no fractional coordinates: the cell is the same, and no atom has been wrapped.
        if structure.cell.tolist() == reference.cell.tolist():
            longest_move = _longest(structure.positions - reference.positions)
            if longest_move < SURELY_NEAREST * self._least_height:
                return 2 * longest_move < skin
        return self._holds_after_deformation(structure, cutoff, skin)

    def _holds_after_deformation(self, structure: Structure, cutoff: float, skin: float) -> bool:
        """Apply the second rule of this module's docstring, which allows for a changed cell and for wrapped atoms."""
        lattice = self.lattice.deformed(structure.cell)
        deformation = self.lattice.inverse @ lattice.basis
        stretches = np.linalg.svd(deformation, compute_uv=False)
        slack = slack_after(stretches, cutoff, skin)
        if slack <= 0:
            return False

        moves = lattice.fractional(structure.positions) - self._reference_fractional
        moves -= lattice.wraps_since(moves, earlier=np.zeros(3))
        if (abs(moves[:, lattice.pbc]) > SURELY_NEAREST).any():
            return False
        return 2 * _longest(lattice.cartesian(moves)) < slack

    @cached_property
    def _least_height(self) -> float:
        """The cell's, over the periodic directions, in Å."""
        return float(self.lattice.heights[self.reference.pbc].min(initial=np.inf))

    @cached_property
    def _reference_fractional(self) -> np.ndarray:
        """The fractional coordinates at the rebuild, of shape [atoms, 3], not wrapped."""
        return self.lattice.fractional(self.reference.positions)

    def ghosts_of(self, rank: int, reach: float) -> np.ndarray:
        """Find the atoms of other ranks that had an image within `reach` Å of an atom of `rank`.

        This is for pictures. The ranks find their own ghosts, and do not tell the driver which they are.
        """
        from scipy.spatial import cKDTree  # slow to import, and a step does not need it here

        lattice = self.lattice
        owned = self.owned[rank]
        wrapped = lattice.wrap(self._reference_fractional, self.origin)
        atoms, shifts = images_in(lattice, wrapped, reach_box(lattice, wrapped[owned], reach))
        images = lattice.cartesian(wrapped[atoms] + shifts)
        tree = cKDTree(lattice.cartesian(wrapped[owned]))
        distances, _ = tree.query(images, distance_upper_bound=reach)  # infinite beyond the bound
        return np.setdiff1d(atoms[np.isfinite(distances)], owned)

    def to_caller_order(self, rows_by_rank: list[np.ndarray], axis: int = 0) -> np.ndarray:
        """Join the ranks' arrays, each with a row per owned atom, into one in the order of the structure's atoms."""
        return np.concatenate(rows_by_rank, axis).take(self._joined_row_of_atom, axis)

    @cached_property
    def _joined_row_of_atom(self) -> np.ndarray:
        """For each atom, its row once the ranks' arrays are put end to end."""
        rows = np.empty(len(self.reference.numbers), np.intp)
        rows[np.concatenate(self.owned)] = np.arange(len(rows))
        return rows


def slack_after(stretches: np.ndarray, cutoff: float, skin: float) -> float:
    """Return what is left of the skin, in Å, after a deformation with these singular values, in descending order."""
    if stretches[0] > _MOST_STRETCH:
        return 0.0
    return float(stretches[-1]) * (cutoff + skin) - cutoff


def _longest(vectors: np.ndarray) -> float:
    """Return the length of the longest of [count, 3] vectors, or zero if there are none."""
    squared_lengths = np.einsum("ij,ij->i", vectors, vectors)
    return float(np.sqrt(squared_lengths.max(initial=0)))
