"""Find atoms that are too close together."""

import numpy as np
import torch
from ase.data import covalent_radii

from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import Edges

_NEVER_BONDED = 0.5  # Å; no pair is this close, nor closer than half the sum of its covalent radii
_BATCH = 4096


def closest_implausible_pair(subdomain: Subdomain, edges: Edges) -> tuple[float, int, int] | None:
    """Its distance and its atoms' ids."""
    half_radii = covalent_radii.take(subdomain.numbers, mode="clip") / 2
    bounds = np.maximum(half_radii[: subdomain.plan.owned] + half_radii.max(initial=0), _NEVER_BONDED)
    suspects = np.flatnonzero(edges.shortest.cpu().numpy() < bounds**2)
    starts, pairs = edges.starts.cpu().numpy(), []
    for first in range(0, len(suspects), _BATCH):
        batch = suspects[first : first + _BATCH]
        counts = starts[batch + 1] - starts[batch]
        receivers = np.repeat(batch, counts)
        rows = np.arange(len(receivers)) + np.repeat(starts[batch + 1] - np.cumsum(counts), counts)
        senders, vectors = (array[torch.from_numpy(rows)].cpu().numpy() for array in (edges.senders, edges.vectors))
        distances = np.linalg.norm(vectors, axis=1)
        close = np.flatnonzero(distances < np.maximum(half_radii[receivers] + half_radii[senders], _NEVER_BONDED))
        if len(close):
            worst = close[distances[close].argmin()]
            ids = subdomain.ids[[receivers[worst], senders[worst]]]
            pairs.append((float(distances[worst]), int(ids.min()), int(ids.max())))
    return min(pairs, default=None)
