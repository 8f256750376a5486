"""A world of data-parallel × graph-parallel ranks."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gpcalc.errors import InputError
from gpcalc.backends.choice import make_workspace
from gpcalc.transport.link import Link


class Groups:
    """Consecutive ranks form a graph-parallel group, which shares one structure or graph.

    Every rank of the world must make it. Under torchrun it starts the default process group if there is
    none. In a lone process it is a world of one.

    Args:
        graph_parallel: The ranks in each graph-parallel group. By default, the whole world.
    """

    def __init__(self, graph_parallel: int | None = None) -> None:
        distributed = dist.is_initialized() or {"RANK", "WORLD_SIZE"} <= os.environ.keys()
        if distributed and not dist.is_initialized():
            dist.init_process_group("gloo")
        rank, world = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        size = world if graph_parallel is None else graph_parallel
        if isinstance(size, bool) or not isinstance(size, int) or size < 1 or world % size:
            divisors = ", ".join(str(n) for n in range(1, world + 1) if world % n == 0)
            raise InputError(f"graph_parallel must divide the world of {world} ranks ({divisors}), but is {size!r}")

        self.graph_size, self.data_size = size, world // size
        self.data_rank, self.graph_rank = divmod(rank, size)
        self.mesh: DeviceMesh | None = None
        if distributed:
            self.mesh = init_device_mesh("cpu", (self.data_size, size), mesh_dim_names=("data", "graph"))
        self._workspace = make_workspace(fused=True, threads=torch.get_num_threads())
        group = self.mesh.get_group("graph") if self.mesh is not None and size > 1 else None
        self._link = Link(group, self._workspace.meter)

    def __repr__(self) -> str:
        return f"Groups(data {self.data_rank} of {self.data_size}, graph {self.graph_rank} of {self.graph_size})"
