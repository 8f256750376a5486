"""The two ends of a step: positions to edge vectors, and the gradients of those vectors to forces and virials.

A *site* is one periodic image of a local atom. The *skin list* names, for each owned atom, the sites that were within
the cutoff plus the skin when the list was built. Each step keeps those that are within the cutoff now.
"""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.conventions import VOIGT
from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import CPU

FORCE_AND_VIRIAL_COLUMNS = 3 + len(VOIGT)
_PIECE = 1 << 22  # edges


class Edges(NamedTuple):
    """The skin list's edges that are shorter than the cutoff now."""

    starts: Tensor  # [owned + 1]
    senders: Tensor  # [edges], int32
    vectors: Tensor  # [edges, 3], formed in float64 and then cast
    shortest: Tensor  # [owned], squared distance to the nearest sender, at most the cutoff's


class SkinList(NamedTuple):
    """A subdomain's skin list on the device."""

    starts: Tensor
    sites: Tensor
    site_atoms: Tensor


class Geometry(Protocol):
    """Both ends of a step, for one cutoff and dtype."""

    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> tuple[Edges, Tensor]:
        """The edges within the cutoff and each one's site, from the positions of the sites and of the owned atoms."""

    def spread(self, graph: Graph, grad_vectors: Tensor) -> Tensor:
        """[local, 3 forces and 6 virials], in float64. Each edge's virial is split equally between its ends."""


class PlainGeometry:
    """In torch, on any device."""

    def __init__(self, cutoff: float, dtype: torch.dtype, device: torch.device = CPU) -> None:
        self._squared_cutoff = cutoff**2
        self._dtype = dtype
        self._device = device
        self._copied: tuple[Subdomain, SkinList] | None = None

    def _moved(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _skin_list_of(self, subdomain: Subdomain) -> SkinList:
        """It is copied to the device once after each rebuild."""
        if self._copied is None or self._copied[0] is not subdomain:
            arrays = subdomain.edge_starts, subdomain.edge_sites, subdomain.site_atoms
            self._copied = subdomain, SkinList._make(map(self._moved, arrays))
        return self._copied[1]

    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> tuple[Edges, Tensor]:
        skin = self._skin_list_of(subdomain)
        return select_edges(
            skin, self._moved(site_positions), self._moved(positions), self._squared_cutoff, self._dtype
        )

    @staticmethod
    def spread(graph: Graph, grad_vectors: Tensor) -> Tensor:
        rows = grad_vectors.new_zeros(len(graph.ids), FORCE_AND_VIRIAL_COLUMNS, dtype=torch.float64)
        spread_gradients(graph.receivers, graph.senders, graph.vectors.detach(), grad_vectors, rows)
        return rows


# Both functions work in pieces, since their float64 rows outweigh all else that an edge has.


def select_edges(
    skin: SkinList, site_positions: Tensor, positions: Tensor, squared_cutoff: float, dtype: torch.dtype
) -> tuple[Edges, Tensor]:
    """The edges within the cutoff, and each one's site."""
    shortest = positions.new_full((len(positions),), squared_cutoff)
    counts = torch.zeros_like(skin.starts)  # entry i + 1 counts the edges of receiver i
    kept_sites = []
    kept_vectors = []
    for start in range(0, max(len(skin.sites), 1), _PIECE):  # with no edges, one empty piece gives the shapes
        sites = skin.sites[start : start + _PIECE]
        candidates = torch.arange(start, start + len(sites), device=sites.device)
        receivers = torch.searchsorted(skin.starts, candidates, right=True) - 1
        vectors = site_positions[sites] - positions[receivers]
        squares = vectors.square().sum(dim=1)
        shortest.scatter_reduce_(0, receivers, squares, "amin")
        (kept,) = (squares < squared_cutoff).nonzero(as_tuple=True)
        counts.index_add_(0, receivers[kept] + 1, torch.ones_like(kept))
        kept_sites.append(sites[kept])
        kept_vectors.append(vectors[kept].to(dtype))
    sites = torch.cat(kept_sites)
    return Edges(counts.cumsum(0), skin.site_atoms[sites], torch.cat(kept_vectors), shortest), sites


def spread_gradients(receivers: Tensor, senders: Tensor, vectors: Tensor, grad_vectors: Tensor, rows: Tensor) -> None:
    """Add each edge's gradient to the forces and virials of its two ends, in `rows`."""
    for start in range(0, max(len(grad_vectors), 1), _PIECE):  # an empty piece keeps the result in autograd
        piece = slice(start, start + _PIECE)
        exact = vectors[piece].double()
        gradients = grad_vectors[piece].double()
        # One half makes the virial symmetric, and another shares it between the edge's ends.
        products = [exact[:, a] * gradients[:, b] + exact[:, b] * gradients[:, a] for a, b in VOIGT]
        half_virial = torch.stack(products, dim=1) / 4
        # The vector points from the receiver to the sender, so the force on the receiver is its gradient.
        rows.index_add_(0, receivers[piece], torch.cat([gradients, half_virial], dim=1))
        rows.index_add_(0, senders[piece], torch.cat([-gradients, half_virial], dim=1))
