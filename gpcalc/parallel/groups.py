"""A world of data-parallel × graph-parallel ranks."""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from gpcalc.backends.choice import make_workspace
from gpcalc.errors import InputError
from gpcalc.transport.link import Link


class Groups:
    """Divides all the ranks of a job, which torch calls the world, into graph-parallel groups.

    The ranks of a group are consecutive, and share one structure or graph. Different groups work on different ones,
    which is data parallelism. With six ranks and `graph_parallel=3`:

    ```text
    rank in the world   0  1  2  3  4  5
    data_rank           0  0  0  1  1  1
    graph_rank          0  1  2  0  1  2
    ```

    Every rank of the world must make it. Under `torchrun` it starts torch's default process group, with gloo, if there
    is none yet. In a lone process it is a world of one.

    Args:
        graph_parallel: The number of ranks in each group. By default the whole world is one group.

    Attributes:
        graph_rank (int): This rank's place in its group.
        graph_size (int): The number of ranks in each group.
        data_rank (int): The place of this rank's group among the groups. Choose training samples by it.
        data_size (int): The number of groups.
        mesh (DeviceMesh | None): The ranks as torch's `DeviceMesh`, with the dimensions "data" and "graph". It is None
            in a lone process.

    Raises:
        InputError: If `graph_parallel` does not divide the number of ranks in the world.
    """

    def __init__(self, graph_parallel: int | None = None) -> None:
        under_torchrun = "RANK" in os.environ and "WORLD_SIZE" in os.environ
        if under_torchrun and not dist.is_initialized():
            dist.init_process_group("gloo")
        distributed = dist.is_initialized()
        world_rank = dist.get_rank() if distributed else 0
        world_size = dist.get_world_size() if distributed else 1

        self.graph_size = _checked_group_size(graph_parallel, world_size)
        self.graph_rank = world_rank % self.graph_size
        self.data_size = world_size // self.graph_size
        self.data_rank = world_rank // self.graph_size

        self.mesh: DeviceMesh | None = None
        group = None
        if distributed:
            self.mesh = init_device_mesh("cpu", (self.data_size, self.graph_size), mesh_dim_names=("data", "graph"))
            if self.graph_size > 1:
                group = self.mesh.get_group("graph")

        # The rest of the toolkit reaches this rank's threads and its peers through these two.
        self._workspace = make_workspace(fused=True, threads=torch.get_num_threads())
        self._link = Link(group, self._workspace.meter)

    def __repr__(self) -> str:
        return f"Groups(data {self.data_rank} of {self.data_size}, graph {self.graph_rank} of {self.graph_size})"


def _checked_group_size(graph_parallel: int | None, world_size: int) -> int:
    """Return the number of ranks in each graph-parallel group."""
    if graph_parallel is None:
        return world_size
    divisors = [size for size in range(1, world_size + 1) if world_size % size == 0]
    is_integer = isinstance(graph_parallel, int) and not isinstance(graph_parallel, bool)
    if not is_integer or graph_parallel not in divisors:
        choices = ", ".join(str(size) for size in divisors)
        raise InputError(
            f"graph_parallel must divide the world of {world_size} ranks ({choices}), but is {graph_parallel!r}"
        )
    return graph_parallel
