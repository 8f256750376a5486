"""Find atoms that are too close together, so that the driver can warn of them. No edge leaves the device for that."""

import weakref

import numpy as np
import torch
from ase.data import covalent_radii
from torch import Tensor

from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import Edges
from gpcalc.protocol.messages import ClosePair

_NEVER_BONDED = 0.5  # Å
_BATCH = 8192  # receivers at a time, which bounds the memory when a whole structure has collapsed

# For as long as a subdomain lasts: half of each local atom's radius, and the square of each receiver's bound.
_limits: weakref.WeakKeyDictionary[Subdomain, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()


def closest_implausible_pair(subdomain: Subdomain, edges: Edges) -> ClosePair | None:
    """Return the closest pair that is within 0.5 Å, or within half the sum of its covalent radii, if there is one.

    This runs on every step. So it first looks only at each receiver's shortest edge, which is already known, and
    assumes the largest atom at its other end. Usually that clears every atom, and no other edge is read.
    """
    if subdomain not in _limits:
        radii = covalent_radii.take(subdomain.numbers, mode="clip") / 2  # [local], Å
        bounds = np.maximum(radii[: subdomain.plan.owned] + radii.max(initial=0), _NEVER_BONDED)
        device = edges.shortest.device
        _limits[subdomain] = torch.from_numpy(radii).to(device), torch.from_numpy(bounds**2).to(device)
    half_radii, squared_bounds = _limits[subdomain]
    (suspects,) = (edges.shortest < squared_bounds).nonzero(as_tuple=True)
    if len(suspects) == 0:
        return None

    found = torch.stack([_closest_among(batch, edges, half_radii) for batch in suspects.split(_BATCH)])
    distance, receiver, sender = min(found.tolist())
    if distance == np.inf:
        return None
    first, second = sorted(subdomain.ids[[int(receiver), int(sender)]].tolist())
    return ClosePair(distance, first, second)


def _closest_among(suspects: Tensor, edges: Edges, half_radii: Tensor) -> Tensor:
    """The length, receiver and sender of their shortest implausible edge. With none, the length is infinite."""
    counts = edges.starts[suspects + 1] - edges.starts[suspects]
    suspect_of_edge = torch.repeat_interleave(counts)
    if len(suspect_of_edge) == 0:  # with a very short cutoff, an atom that has no edges is a suspect too
        return half_radii.new_full((3,), np.inf)
    # The suspects' edges are numbered 0, 1, 2, ... here. Each suspect's offset turns that into rows of `edges`.
    offsets = edges.starts[suspects + 1] - counts.cumsum(0)
    rows = torch.arange(len(suspect_of_edge), device=suspects.device) + offsets[suspect_of_edge]
    receivers = suspects[suspect_of_edge]
    senders = edges.senders[rows]
    distances = edges.vectors[rows].norm(dim=1).double()

    limits = (half_radii[receivers] + half_radii[senders]).clamp(min=_NEVER_BONDED)
    shortest, place = distances.where(distances < limits, np.inf).min(dim=0, keepdim=True)
    return torch.cat([shortest, receivers[place], senders[place]])
