"""The neighbour search on a CPU.

It runs on sites, which are periodic images written out as points, so it knows nothing of cells. It uses a k-d tree,
which costs nothing for vacuum, however much there is.
"""

from collections.abc import Callable

import numpy as np
from scipy.spatial import cKDTree

from gpcalc.domain.structure import MAX_NEIGHBOURS, check_apart, check_neighbours

MOST_UNSORTED = 256  # atoms; so few stay in the cache in any order
_CHUNK = 256  # receivers per query, which bounds the search's memory
_PROBE_STRIDE = 64  # one receiver in this many has its neighbours counted before any are listed
_ROUNDING_MARGIN = 1e-9  # Å

# A chunk's edges are sorted by one 64-bit key each, which is much faster than sorting by three arrays:
#
#     bits 52 to 62                  bits 32 to 51                     bits 0 to 31
#     the receiver, in its chunk     the length, in units of           the sender's site
#                                    reach / _LENGTH_UNITS
_RECEIVER_BIT = 52
_LENGTH_BIT = 32
_LENGTH_UNITS = 2**19


def compact_order(points: np.ndarray) -> np.ndarray:
    """Order [count, 3] points so that consecutive ones lie close together, and return their indices in that order.

    Kernels work on runs of consecutive receivers. In this order, those share most of their senders.
    """
    if len(points) <= MOST_UNSORTED:
        return np.arange(len(points))
    return cKDTree(points, leafsize=6).indices.astype(np.int64)


def find_pairs(
    sites: np.ndarray,
    own_sites: np.ndarray,
    cutoff: float,
    reach: float,
    site_ids: np.ndarray,
    map_chunks: Callable = map,
) -> tuple[np.ndarray, np.ndarray]:
    """Find the sites that lie within `reach` of each owned atom.

    Args:
        sites: The position of every site, of shape [sites, 3], in Å.
        own_sites: For each owned atom, the index of the site where it lies itself.
        cutoff: The model's cutoff, in Å. The limit on an atom's neighbours applies within it.
        reach: How far to search, in Å.
        site_ids: For each site, its atom's index in the user's structure. Errors name atoms by it.
        map_chunks: A function like `map`, which may spread the work over threads.

    Returns:
        The number of edges of each owned atom, and for each edge the site of its sender, as int32. Edges are sorted by
        receiver and then by length, so that kernels read their radial tables in order.

    Raises:
        InputError: If two atoms coincide, or if one has too many neighbours.
    """
    tree = cKDTree(sites, leafsize=24, balanced_tree=False)

    def search_chunk(start: int) -> tuple[np.ndarray, np.ndarray]:
        receiver_sites = own_sites[start : start + _CHUNK]
        receiver_ids = site_ids[receiver_sites]
        centres = sites[receiver_sites]

        # Counting for a few atoms first finds a collapsed clump before its pairs fill the memory.
        # Here and below, every atom finds itself too, so one is taken off its count.
        probe_counts = tree.query_ball_point(centres[::_PROBE_STRIDE], cutoff, return_length=True) - 1
        check_neighbours(probe_counts, receiver_ids[::_PROBE_STRIDE], cutoff)

        chunk_tree = cKDTree(centres, leafsize=8)
        pairs = chunk_tree.sparse_distance_matrix(tree, reach + _ROUNDING_MARGIN, output_type="ndarray")
        receivers = pairs["i"]
        sender_sites = pairs["j"]
        distances = pairs["v"]

        counts = np.bincount(receivers, minlength=len(centres)) - 1
        if counts.max() > MAX_NEIGHBOURS:
            counts_within_cutoff = np.bincount(receivers[distances < cutoff], minlength=len(centres)) - 1
            check_neighbours(counts_within_cutoff, receiver_ids, cutoff)

        is_edge = sender_sites != receiver_sites[receivers]
        shortest = np.where(is_edge, distances, np.inf).argmin()
        if is_edge[shortest]:
            check_apart(distances[shortest], receiver_ids[receivers[shortest]], site_ids[sender_sites[shortest]])

        lengths = (distances * (_LENGTH_UNITS / reach)).astype(np.int64)
        keys = (receivers << _RECEIVER_BIT) | (lengths << _LENGTH_BIT) | sender_sites
        keys = keys[is_edge]
        keys.sort()
        return counts, keys.astype(np.int32)  # the cast keeps the low 32 bits: the sender's site

    # The empty arrays give the results their types on a rank that owns no atom.
    edge_counts = [np.empty(0, np.int64)]
    edge_sites = [np.empty(0, np.int32)]
    for chunk_counts, chunk_sites in map_chunks(search_chunk, range(0, len(own_sites), _CHUNK)):
        edge_counts.append(chunk_counts)
        edge_sites.append(chunk_sites)
    return np.concatenate(edge_counts), np.concatenate(edge_sites)
