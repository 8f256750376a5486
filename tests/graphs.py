"""Graphs that no structure would give, and a watch on the size of tensors."""

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpcalc.backends.choice import make_workspace
from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.graph.graph import Graph
from gpcalc.graph.halo import Halo
from gpcalc.transport.link import Link


def graph_of(degrees, senders, vectors=None, fused=True, threads=1, interior=0):
    """A one-rank graph with any edges at all."""
    atoms, workspace = len(degrees), make_workspace(fused, threads)
    halo = Halo(HaloPlan(atoms, interior, np.empty(0, np.int64), [0], [0]), Link(None, workspace.meter), workspace)
    starts, senders = torch.tensor([0, *np.cumsum(degrees)]).long(), torch.as_tensor(senders).int()
    shifts = torch.arange(len(senders))[:, None].expand(-1, 3)  # they tell repeated edges apart
    return Graph(
        None, torch.arange(atoms), vectors, {}, {1: atoms}, None, starts, senders, lambda: shifts, halo, workspace
    )


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result
