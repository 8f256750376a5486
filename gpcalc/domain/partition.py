"""Which rank owns which atoms.

A partition is a list with an array of atom indices for each rank. Without weights the ranks get even numbers of atoms.
With a weight for each atom, they get even shares of the total weight.
"""

import numpy as np

from gpcalc.domain.lattice import Lattice

_SAMPLE = 4096  # about this many atoms are looked at to choose a cut's direction
_CUT_WIDTH = 2.5  # Å on each side of a cut, within which atoms count as its cost
_GAP_BINS = 256  # slices of the cell among which a gap is sought; it must be a power of two


def emptiest_origin(lattice: Lattice, fractional: np.ndarray) -> np.ndarray:
    """Choose where to cut each periodic direction open, as three fractional coordinates.

    The choice is the middle of the widest gap between atoms, so that wrapping does not split a cluster or a slab.
    """
    origin = np.zeros(3)
    for axis in np.flatnonzero(lattice.pbc):
        unwrapped_bins = np.floor(fractional[:, axis] * _GAP_BINS).astype(np.int64)
        bins = unwrapped_bins & (_GAP_BINS - 1)  # the same as % _GAP_BINS, and faster
        occupied = np.flatnonzero(np.bincount(bins))
        if len(occupied) == 0:
            continue
        # The last gap runs through the cell's face, to the image of the first occupied bin.
        gaps = np.diff(occupied, append=occupied[0] + _GAP_BINS)
        widest = gaps.argmax()
        middle = occupied[widest] + (gaps[widest] + 1) / 2
        origin[axis] = middle / _GAP_BINS % 1
    return origin


def partition_by_index(atoms: int, ranks: int, weights: np.ndarray | None = None) -> list[np.ndarray]:
    """Give each rank a run of consecutive atoms, wherever they lie."""
    cuts = [_count_in_share(atoms, weights, share=rank, parts=ranks) for rank in range(1, ranks)]
    return np.split(np.arange(atoms), cuts)


def partition_in_space(points: np.ndarray, ranks: int, weights: np.ndarray | None = None) -> list[np.ndarray]:
    """Give each rank a compact box of the [atoms, 3] points, in Å, by recursive coordinate bisection.

    A plane cuts the atoms in two, with a share for half of the ranks on each side. Each side is then cut in the same
    way, until there is one part for every rank.
    """

    def bisect(atoms: np.ndarray, parts: int) -> list[np.ndarray]:
        if parts == 1 or len(atoms) == 0:
            return [atoms] * parts
        parts_below = parts // 2

        # An odd stride does not keep meeting the same site of a crystal's cell, whose atoms are often 2, 4 or 8.
        stride = (len(atoms) // _SAMPLE) | 1
        sample = atoms[::stride]
        axis = _cheapest_axis(points[sample], _weights_of(sample, weights), parts)

        order = np.argsort(points[:, axis].take(atoms))
        sorted_weights = _weights_of(order, _weights_of(atoms, weights))
        count_below = _count_in_share(len(atoms), sorted_weights, share=parts_below, parts=parts)

        # A mask keeps the indices ascending, so that every later gather by them reads memory in order.
        is_below = np.zeros(len(atoms), bool)
        is_below[order[:count_below]] = True
        return bisect(atoms[is_below], parts_below) + bisect(atoms[~is_below], parts - parts_below)

    return bisect(np.arange(len(points)), ranks)


def _weights_of(indices: np.ndarray, weights: np.ndarray | None) -> np.ndarray | None:
    """Return `weights[indices]`, if there are weights."""
    if weights is None:
        return None
    return weights.take(indices)


def _count_in_share(atoms: int, weights: np.ndarray | None, share: int, parts: int) -> int:
    """Count the leading atoms that make up `share / parts` of the whole, by weight if there are weights."""
    if weights is None or atoms == 0:
        return atoms * share // parts
    running_total = np.cumsum(weights)
    wanted = running_total[-1] * share / parts
    # An atom goes to the side on which the larger half of its weight lies.
    midpoints = running_total - weights / 2
    return int(np.searchsorted(midpoints, wanted))


def _cheapest_axis(points: np.ndarray, weights: np.ndarray | None, parts: int) -> int:
    """Choose the axis to cut across: the longest, unless a cut across another passes through a gap or a neck.

    A cut's cost is the number of atoms near it, since those become ghosts of the other side.
    """
    costs = []
    for coordinates in points.T:
        order = np.argsort(coordinates)
        count_below = _count_in_share(len(order), _weights_of(order, weights), share=parts // 2, parts=parts)
        beside_cut = order[np.clip([count_below - 1, count_below], 0, len(order) - 1)]
        plane = coordinates[beside_cut].mean()
        costs.append(np.count_nonzero(abs(coordinates - plane) < _CUT_WIDTH))

    longest = int(np.ptp(points, axis=0).argmax())
    cheapest = int(np.argmin(costs))
    if costs[cheapest] < costs[longest] / 2:
        return cheapest
    return longest
