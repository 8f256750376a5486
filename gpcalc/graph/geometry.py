"""Positions to edge vectors, and edge gradients to forces and virials, in fused and plain forms."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.conventions import VOIGT
from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import CPU, Workspace, dtype_name
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.geometry import generate_select, generate_spread

_PIECE = 1 << 22  # edges


class Edges(NamedTuple):
    """The skin list's edges that are shorter than the cutoff now."""

    starts: Tensor  # [owned + 1]
    sites: Tensor  # [edges], int32
    senders: Tensor  # [edges], int32
    vectors: Tensor  # [edges, 3], formed in float64 and then cast
    shortest: Tensor  # [owned], squared distance to the nearest sender, at most the cutoff's


class Geometry(Protocol):
    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> Edges: ...

    def spread(self, graph: Graph, gradient: Tensor) -> Tensor: ...


class PlainGeometry:
    """In torch, on any device. It works in pieces, since its float64 rows outweigh all else that an edge has."""

    def __init__(self, cutoff: float, dtype: torch.dtype, device: torch.device = CPU) -> None:
        self._limit, self._dtype, self._device = cutoff**2, dtype, device
        self._lists: tuple[Subdomain, list[Tensor]] | None = None

    def _moved(self, *arrays: np.ndarray) -> list[Tensor]:
        return [torch.from_numpy(array).to(self._device) for array in arrays]

    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> Edges:
        if self._lists is None or self._lists[0] is not subdomain:
            self._lists = subdomain, self._moved(subdomain.edge_starts, subdomain.edge_sites, subdomain.site_atoms)
        (skin_starts, skin_sites, site_atoms), (ends, centres) = self._lists[1], self._moved(site_positions, positions)
        shortest, counts, parts = centres.new_full((len(centres),), self._limit), torch.zeros_like(skin_starts), []
        for start in range(0, max(len(skin_sites), 1), _PIECE):
            sites = skin_sites[start : start + _PIECE]
            edges = torch.arange(start, start + len(sites), device=self._device)
            receivers = torch.searchsorted(skin_starts, edges, right=True) - 1
            vectors = ends[sites] - centres[receivers]
            squares = vectors.square().sum(dim=1)
            shortest.scatter_reduce_(0, receivers, squares, "amin")
            (kept,) = (squares < self._limit).nonzero(as_tuple=True)
            counts.index_add_(0, receivers[kept] + 1, torch.ones_like(kept))
            parts.append((sites[kept], vectors[kept].to(self._dtype)))
        sites, vectors = map(torch.cat, zip(*parts, strict=True))
        return Edges(counts.cumsum(0), sites, site_atoms[sites], vectors, shortest)

    @staticmethod
    def spread(graph: Graph, gradient: Tensor) -> Tensor:
        """[local, 3 forces and 6 virials]. Each edge's symmetrised virial is split equally between its ends."""
        rows = gradient.new_zeros(len(graph.ids), 9, dtype=torch.float64)
        arrays = graph.vectors.detach(), gradient, graph.receivers, graph.senders
        for vectors, slopes, receivers, senders in zip(*(array.split(_PIECE) for array in arrays), strict=True):
            vectors, slopes = vectors.double(), slopes.double()
            pairs = [vectors[:, a] * slopes[:, b] + vectors[:, b] * slopes[:, a] for a, b in VOIGT]
            half_virial = torch.stack(pairs, dim=1) / 4
            rows.index_add_(0, receivers, torch.cat([slopes, half_virial], dim=1))
            rows.index_add_(0, senders, torch.cat([-slopes, half_virial], dim=1))
        return rows


class FusedGeometry:
    def __init__(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> None:
        self._limit, self._dtype, self._empty = np.array([cutoff**2]), dtype, workspace.empty
        self._select = load_kernel(generate_select, dtype_name(dtype)).call
        self._spread = load_kernel(generate_spread, dtype_name(dtype)).call

    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> Edges:
        owned, most = subdomain.plan.owned, len(subdomain.edge_sites)
        inputs = self._limit, subdomain.edge_starts, subdomain.edge_sites, subdomain.site_atoms
        addresses = [array.ctypes.data for array in (*inputs, site_positions, positions)]
        room = Edges(
            self._empty((owned + 1,), torch.int64),
            self._empty((most,), torch.int32),
            self._empty((most,), torch.int32),
            self._empty((most, 3), self._dtype),
            self._empty((owned,), torch.float64),
        )
        self._select(owned, *addresses, *(tensor.data_ptr() for tensor in room))
        count = int(room.starts[-1])
        return room._replace(sites=room.sites[:count], senders=room.senders[:count], vectors=room.vectors[:count])

    def spread(self, graph: Graph, gradient: Tensor) -> Tensor:
        rows = self._empty((len(graph.ids), 9), torch.float64).zero_()
        tensors = graph.edge_starts, graph.senders32, graph.vectors, gradient.contiguous(), rows
        self._spread(graph.owned, *(tensor.data_ptr() for tensor in tensors))
        return rows
