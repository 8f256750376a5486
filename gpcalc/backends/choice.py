"""The one place where a back end is chosen."""

from functools import partial

import torch

from gpcalc.backends.gpu.search import find_pairs_on
from gpcalc.domain.search import find_pairs
from gpcalc.domain.subdomain import Peers
from gpcalc.graph.geometry import FusedGeometry, Geometry, PlainGeometry
from gpcalc.graph.workspace import CPU, Workspace, runs_triton
from gpcalc.runtime.meter import Meter
from gpcalc.transport.link import Link


def make_workspace(fused: bool, threads: int = 1, meter: Meter | None = None, device: torch.device = CPU) -> Workspace:
    return Workspace(fused, threads, meter, device)


def make_geometry(cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
    if workspace.fused and not runs_triton(workspace.device):
        return FusedGeometry(cutoff, dtype, workspace)
    return PlainGeometry(cutoff, dtype, workspace.device)


def make_peers(link: Link, workspace: Workspace) -> Peers:
    on_threads = partial(find_pairs, map_chunks=workspace.team.map)
    search = partial(find_pairs_on, workspace.device) if runs_triton(workspace.device) else on_threads
    return Peers(link.rank, link.size, link.all_to_all, search)
