"""The one place where a back end is chosen. Everything else gets its back end from here."""

import numpy as np
import torch

from gpcalc.backends.base import Backend
from gpcalc.backends.cpu.backend import CpuBackend
from gpcalc.backends.cpu.batch_search import CpuBatchSearch
from gpcalc.backends.fuser import BackendFuser
from gpcalc.backends.gpu.backend import GpuBackend
from gpcalc.domain.batch import Batch
from gpcalc.domain.batch_search import BatchSearch
from gpcalc.domain.subdomain import Peers
from gpcalc.graph.geometry import Geometry, PlainGeometry
from gpcalc.graph.workspace import CPU, Workspace
from gpcalc.kernels.gpu.compiler import interpreting
from gpcalc.runtime.meter import Meter
from gpcalc.transport.link import Link


def backend_for(device: torch.device) -> Backend:
    """Under Triton's interpreter a CPU takes a GPU's paths too, which is how they are tested without one."""
    if device.type == "cpu" and not interpreting():
        return CpuBackend()
    return GpuBackend()


def make_workspace(fused: bool, threads: int = 1, meter: Meter | None = None, device: torch.device = CPU) -> Workspace:
    """A workspace whose layers, if `fused`, run on the back end of `device`."""
    return Workspace(BackendFuser(backend_for(device)), fused, threads, meter or Meter(), device)


def make_geometry(cutoff: float, dtype: torch.dtype, workspace: Workspace) -> Geometry:
    """What turns positions into edges, and their gradients into forces."""
    if not workspace.fused:
        return PlainGeometry(cutoff, dtype, workspace.device)
    return backend_for(workspace.device).geometry(cutoff, dtype, workspace)


def make_batch_search(batch: Batch, bases: np.ndarray, cutoff: float, workspace: Workspace) -> BatchSearch:
    """The structures are small, so they are searched on the host whatever the device."""
    return CpuBatchSearch(batch, bases, cutoff, workspace.team)


def make_peers(link: Link, workspace: Workspace) -> Peers:
    """What building a subdomain needs: a way to reach the other ranks, and a neighbour search."""
    backend = backend_for(workspace.device)
    return Peers(link.rank, link.size, link.all_to_all, backend.search(workspace), backend.most_unsorted)
