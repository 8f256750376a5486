"""A rank's device, and its share of that device's memory."""

import os
import socket
from collections.abc import Callable

import torch

from gpcalc.errors import InputError
from gpcalc.runtime.resources import available_memory
from gpcalc.transport.link import Link

_RESERVED = 2 * 2**30  # bytes on a GPU for one rank's tiles, its libraries and the allocator's slack


def open_device(name: str, tf32: bool) -> torch.device:
    """Make "cpu", "cuda" or "cuda:N" this process's device, and return it.

    Raises:
        InputError: If this host has no such GPU.
    """
    if name == "cpu":
        return torch.device(name)
    index = torch.device(name).index or 0
    count = torch.cuda.device_count()
    if index >= count or not torch.cuda.is_available():
        raise InputError(
            f"device={name!r} is absent on a rank's host: torch {torch.__version__} sees {count} GPUs there"
        )
    torch.cuda.set_device(index)
    torch.set_float32_matmul_precision("high" if tf32 else "highest")
    torch.backends.cudnn.allow_tf32 = tf32
    return torch.device("cuda", index)


def gpu_name(device: torch.device) -> str:
    """Return a name that is the same only for ranks that share a GPU, whatever their hosts. It is empty for a CPU."""
    if device.type != "cuda":
        return ""
    return str(torch.cuda.get_device_properties(device).uuid)


def free_memory(device: torch.device, sharers: int) -> int:
    """Return the bytes that steps may use on a GPU that `sharers` ranks share."""
    free, _ = torch.cuda.mem_get_info(device)
    return max(free - sharers * _RESERVED, 0)


def share_of_free_memory(device: torch.device, link: Link) -> Callable[[], int]:
    """Return the function that gives this rank's share of the bytes free on its GPU or host. Every rank must call it.

    With GPCALC_SAVE_MEMORY=1 it gives zero, so that a rank holds only what it must.
    """
    place = gpu_name(device) or socket.gethostname()
    sharers = link.gather_texts(place).count(place)
    if os.environ.get("GPCALC_SAVE_MEMORY") == "1":
        return lambda: 0
    if gpu_name(device):
        return lambda: free_memory(device, sharers) // sharers
    return lambda: available_memory() // sharers
