"""The memory, threads and clock that a rank lends to the layers it runs."""

import copy
import math
from functools import partial

import torch
from torch import Tensor

from gpcalc.kernels.gpu.compiler import interpreting
from gpcalc.runtime.arena import Arena
from gpcalc.runtime.meter import Meter
from gpcalc.runtime.team import Team

CPU = torch.device("cpu")
_SMALL = 1 << 16  # bytes; the system allocator reuses such blocks by itself

# MKL detects the CPU in its first sin, exp or the like, with no lock. On Intel CPUs a second thread that arrives
# meanwhile computes with half the digits, so the first call is made here, on one thread.
torch.ones(1, dtype=torch.float32, device=CPU).exp()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def runs_triton(device: torch.device) -> bool:
    """Under Triton's interpreter a CPU takes a GPU's paths too, which is how they are tested without one."""
    return device.type != "cpu" or interpreting()


class Workspace:
    def __init__(self, fused: bool, threads: int = 1, meter: Meter | None = None, device: torch.device = CPU) -> None:
        self.fused, self.device = fused, device
        self.meter = meter or Meter()
        self.arena = Arena()
        self.team = Team(threads, self.meter, thread_setup=partial(torch.set_flush_denormal, True))

    def with_kernels(self, fused: bool) -> "Workspace":
        """The same memory, threads and clock."""
        other = copy.copy(self)
        other.fused = fused
        return other

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None = None) -> Tensor:
        device = device or self.device
        if device != CPU or math.prod(shape) * dtype.itemsize < _SMALL:
            return torch.empty(shape, dtype=dtype, device=device)
        memory = self.arena.empty((*shape[:-1], shape[-1] * dtype.itemsize), "uint8")
        return torch.from_numpy(memory).view(dtype)
