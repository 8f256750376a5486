"""Partial radial distribution functions, accumulated without a trajectory.

They may reach further than the model, so each sample finds its own surroundings. Pairs are counted and never listed.
"""

from collections.abc import Callable
from itertools import combinations_with_replacement

import numpy as np

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.partition import emptiest_origin
from gpcalc.motion.system import System

BINS = 200


def empty_tallies(system: System, cutoff: float) -> dict[str, np.ndarray]:
    """Return the tallies before the first sample. Pairs of elements are in the order AA, AB, ..., BB, ..."""
    elements = len(system.composition)
    return {
        "rdf_numbers": np.array(list(system.composition)),
        "rdf_atom_counts": np.array(list(system.composition.values())),
        "rdf_cutoff": np.array(cutoff),
        "rdf_samples": np.array(0),
        # [pairs of elements, bins], Å³: the neighbours of all atoms times the volume, summed over the samples
        "rdf_neighbours": np.zeros((elements * (elements + 1) // 2, BINS)),
    }


def sample(
    tallies: dict[str, np.ndarray],
    positions: np.ndarray,
    numbers: np.ndarray,
    lattice: Lattice,
    volume: float,
    find_sites: Callable[[np.ndarray, Lattice, float], np.ndarray],
    add_up: Callable[[np.ndarray], np.ndarray],
) -> dict[str, np.ndarray]:
    """Take one sample, and return the new tallies.

    Args:
        tallies: Those so far.
        positions: The owned atoms', in Å.
        numbers: Their atomic numbers.
        lattice: That of the current cell.
        volume: That cell's, in Å³.
        find_sites: Takes the owned atoms' rows, which start with fractional coordinates, the lattice and a distance.
            It returns the rows of all images of all ranks' atoms that may be so near.
        add_up: Sums an array over the ranks.
    """
    from scipy.spatial import cKDTree  # slow to import, and the driver never gets here

    cutoff = float(tallies["rdf_cutoff"])
    fractional = lattice.fractional(positions)
    fractional = lattice.wrap(fractional, emptiest_origin(lattice, fractional))
    sites = find_sites(np.column_stack([fractional, numbers]), lattice, cutoff)
    own_points = lattice.cartesian(fractional)
    site_points = lattice.cartesian(sites[:, :3])

    elements = tallies["rdf_numbers"].tolist()
    centres = {element: cKDTree(own_points[numbers == element]) for element in elements}
    others = {element: cKDTree(site_points[sites[:, 3] == element]) for element in elements}
    edges = np.linspace(0, cutoff, BINS + 1)
    edges[0] = 1e-7  # Å. Each atom finds itself below this, whatever the rounding.
    counts = np.zeros_like(tallies["rdf_neighbours"])
    for row, (first, second) in zip(counts, combinations_with_replacement(elements, 2), strict=True):
        row[:] = centres[first].count_neighbors(others[second], edges, cumulative=False)[1:]

    neighbours = tallies["rdf_neighbours"] + volume * add_up(counts)
    return tallies | {"rdf_samples": np.array(tallies["rdf_samples"] + 1), "rdf_neighbours": neighbours}
