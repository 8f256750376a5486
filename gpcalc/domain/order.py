"""The order in which a rank keeps its atoms."""

import numpy as np
from scipy.spatial import cKDTree

MOST_UNSORTED = 256  # atoms; so few stay in a CPU's cache in any order


def compact_order(points: np.ndarray, most_unsorted: int) -> np.ndarray:
    """Order [count, 3] points so that consecutive ones lie close together, and return their indices in that order.

    Kernels work on runs of consecutive receivers. In this order, those share most of their senders.
    """
    if len(points) <= most_unsorted:
        return np.arange(len(points))
    return cKDTree(points, leafsize=6).indices.astype(np.int64)
