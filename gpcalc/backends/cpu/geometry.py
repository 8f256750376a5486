"""The two ends of a step under autograd on the CPU, each as one launch of a kernel."""

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import FORCE_AND_VIRIAL_COLUMNS, Edges
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.geometry import generate_select, generate_spread
from gpcalc.kernels.signature import dtype_name


class CpuGeometry:
    """It follows `graph.geometry.Geometry`."""

    def __init__(self, cutoff: float, dtype: torch.dtype, workspace: Workspace) -> None:
        self._dtype = dtype
        self._workspace = workspace
        self._select = load_kernel(generate_select, dtype_name(dtype)).bind(squared_cutoff=np.array([cutoff**2]))
        self._spread = load_kernel(generate_spread, dtype_name(dtype))

    def select(self, subdomain: Subdomain, site_positions: np.ndarray, positions: np.ndarray) -> tuple[Edges, Tensor]:
        empty = self._workspace.empty
        owned = subdomain.plan.owned
        candidates = len(subdomain.edge_sites)
        sites = empty((candidates,), torch.int32)
        room = Edges(
            starts=empty((owned + 1,), torch.int64),
            senders=empty((candidates,), torch.int32),
            vectors=empty((candidates, 3), self._dtype),
            shortest=empty((owned,), torch.float64),
        )
        select = self._select.bind(
            skin_starts=subdomain.edge_starts,
            skin_sites=subdomain.edge_sites,
            site_atoms=subdomain.site_atoms,
            site_positions=site_positions,
            positions=positions,
            edge_starts=room.starts,
            edge_sites=sites,
            senders=room.senders,
            vectors=room.vectors,
            shortest=room.shortest,
        )
        select(0, owned)
        kept = int(room.starts[-1])
        return room._replace(senders=room.senders[:kept], vectors=room.vectors[:kept]), sites[:kept]

    def spread(self, graph: Graph, grad_vectors: Tensor) -> Tensor:
        rows = self._workspace.empty((len(graph.ids), FORCE_AND_VIRIAL_COLUMNS), torch.float64).zero_()
        spread = self._spread.bind(
            edge_starts=graph.edge_starts,
            senders=graph.senders32,
            vectors=graph.vectors,
            grad_vectors=grad_vectors.contiguous(),
            forces_and_virials=rows,
        )
        spread(0, graph.owned)
        return rows
