"""The memory, threads and clock that a rank lends to the layers it runs."""

import copy
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpcalc.graph.fuser import Fuser
from gpcalc.runtime.alignment import map_pages
from gpcalc.runtime.arena import Arena
from gpcalc.runtime.meter import Meter
from gpcalc.runtime.team import Team

CPU = torch.device("cpu")
_SMALL = 1 << 16  # bytes; the system allocator reuses such blocks by itself

# MKL detects the CPU in its first sin, exp or the like, with no lock. On Intel CPUs a second thread that arrives
# meanwhile computes with half the digits, so the first call is made here, on one thread.
torch.ones(1, dtype=torch.float32, device=CPU).exp()


class Workspace:
    """What lasts from step to step on one rank. `backends.choice.make_workspace` makes it."""

    def __init__(self, fuser: Fuser, fused: bool, threads: int, meter: Meter, device: torch.device) -> None:
        self.fuser = fuser
        self.fused = fused  # whether layers take their fused forms, or their plain ones
        self.device = device
        self.meter = meter
        self.arena = Arena()
        self.free_memory: Callable[[], int] = lambda: 0  # this rank's share of its device's, in bytes, at the moment
        self.team = Team(threads, meter, thread_setup=partial(torch.set_flush_denormal, True))

    def with_kernels(self, fused: bool) -> "Workspace":
        """The same memory, threads and clock, with the other choice of fused or plain forms."""
        other = copy.copy(self)
        other.fused = fused
        return other

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        """As `torch.empty`, but a large tensor on the host takes pages that earlier steps have already touched."""
        device = device or self.device
        if device != CPU or math.prod(shape) * dtype.itemsize < _SMALL:
            return torch.empty(shape, dtype=dtype, device=device)
        memory = self.arena.empty((*shape[:-1], shape[-1] * dtype.itemsize), "uint8")
        return torch.from_numpy(memory).view(dtype)

    def reserve(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """As `torch.empty`, for a large tensor whose end may never be used. On the host, that end takes no memory."""
        size = math.prod(shape) * dtype.itemsize
        if self.device != CPU or size < _SMALL:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.from_numpy(map_pages(size)).view(dtype).view(shape)
