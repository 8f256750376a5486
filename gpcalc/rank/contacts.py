"""Find atoms that are too close together, so that the driver can warn of them."""

import weakref

import numpy as np
import torch
from ase.data import covalent_radii

from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import Edges
from gpcalc.protocol.messages import ClosePair

_NEVER_BONDED = 0.5  # Å
_BATCH = 4096  # receivers at a time, which bounds the memory when a whole structure has collapsed

# For as long as a subdomain lasts: half of each local atom's radius, and the square of each receiver's bound.
_limits: weakref.WeakKeyDictionary[Subdomain, tuple[np.ndarray, np.ndarray]] = weakref.WeakKeyDictionary()


def closest_implausible_pair(subdomain: Subdomain, edges: Edges) -> ClosePair | None:
    """Return the closest pair that is within 0.5 Å, or within half the sum of its covalent radii, if there is one.

    This runs on every step. So it first looks only at each receiver's shortest edge, which is already known, and
    assumes the largest atom at its other end. Usually that clears every atom, and no other edge is read.
    """
    if subdomain not in _limits:
        half_radii = covalent_radii.take(subdomain.numbers, mode="clip") / 2  # [local], Å
        bounds = np.maximum(half_radii[: subdomain.plan.owned] + half_radii.max(initial=0), _NEVER_BONDED)
        _limits[subdomain] = half_radii, bounds**2
    half_radii, squared_bounds = _limits[subdomain]
    (suspects,) = (edges.shortest.cpu().numpy() < squared_bounds).nonzero()

    pairs = []
    for start in range(0, len(suspects), _BATCH):
        pair = _closest_among(suspects[start : start + _BATCH], subdomain, edges, half_radii)
        if pair is not None:
            pairs.append(pair)
    return min(pairs, default=None)


def _closest_among(
    suspects: np.ndarray, subdomain: Subdomain, edges: Edges, half_radii: np.ndarray
) -> ClosePair | None:
    """Look at every edge that the owned atoms `suspects` receive."""
    starts = edges.starts.cpu().numpy()
    counts = starts[suspects + 1] - starts[suspects]
    receivers = np.repeat(suspects, counts)
    # The suspects' edges are numbered 0, 1, 2, ... here. Each suspect's offset turns that into rows of `edges`.
    offsets = starts[suspects + 1] - np.cumsum(counts)
    rows = torch.from_numpy(np.arange(len(receivers)) + np.repeat(offsets, counts))
    senders = edges.senders[rows].cpu().numpy()
    distances = np.linalg.norm(edges.vectors[rows].cpu().numpy(), axis=1)

    limits = np.maximum(half_radii[receivers] + half_radii[senders], _NEVER_BONDED)
    too_close = np.flatnonzero(distances < limits)
    if len(too_close) == 0:
        return None
    closest = too_close[distances[too_close].argmin()]
    ids = subdomain.ids[[receivers[closest], senders[closest]]]
    return ClosePair(float(distances[closest]), first=int(ids.min()), second=int(ids.max()))
