"""Binding actions to tiles on a GPU. Tiles are large, and serve only to bound the memory.

Binding turns a sweep into *launches*: functions with no arguments, each of which queues some work on fixed addresses.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Sweep, Tiling
from gpcalc.kernels.gpu.compiler import Kernel
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE, TileBuffer
from gpcalc.nn.recompute import tiles

TILE = 16384  # atoms whose wide rows exist at once
_MOST_TILE_BYTES = 1 << 30  # which makes the tiles of the widest networks smaller
_TILE_FOR_EDGES = 512  # atoms; their sums, and the values of their edges, are far wider still
_PLAIN_TILE = 256  # atoms; plain forms keep every term of a contraction, or a matrix for each atom
_ALIGNMENT = 256  # bytes

Launch = Callable[[], object]


@dataclass(frozen=True)
class NeedsHost:
    """A launch that may wait for the device or for other ranks, and so cannot be part of a CUDA graph."""

    launch: Launch

    def __call__(self) -> object:
        return self.launch()


class GpuTile:
    """Consecutive rows, with the memory of their tile buffers, which may have more rows."""

    def __init__(self, rows: slice, buffers: dict[TileBuffer, Tensor]) -> None:
        self.rows = rows
        self.count = rows.stop - rows.start
        self._buffers = buffers

    def of(self, rows: Tensor | TileBuffer) -> Tensor:
        return self._buffers[rows][: self.count] if isinstance(rows, TileBuffer) else rows[self.rows]

    def parts(self, size: int) -> Iterator["GpuTile"]:
        for rows in tiles(range(self.rows.start, self.rows.stop), size):
            skipped = rows.start - self.rows.start
            yield GpuTile(rows, {buffer: memory[skipped:] for buffer, memory in self._buffers.items()})


class Binder(NamedTuple):
    """A GPU's own kind of an action's code. `bind(tile, **arrays)` checks and slices once, and returns launches."""

    bind: Callable[..., list[Launch]]


def bind_code(code: Any, tile: GpuTile, arrays: dict[str, Any]) -> list[Launch]:
    """The launches of an action on one tile."""
    if isinstance(code, Binder):
        return code.bind(tile, **arrays)
    return [NeedsHost(partial(code, tile, **arrays))]


def run_code(code: Any, count: int, arrays: dict[str, Any]) -> None:
    """Run an action now, on the first rows of some tensors, as a check does."""
    for launch in bind_code(code, GpuTile(slice(0, count), buffers={}), arrays):
        launch()


def bind_kernel(kernel: Kernel, tile: GpuTile, arrays: dict[str, Any]) -> Launch:
    """The kernel takes the arrays that it declares, and of those with rows the tile's part."""
    tensors = {}
    for name, declared in kernel.signature.arrays.items():
        if declared.shape[0] == ROWS:
            tensors[name] = tile.of(arrays[name])
        elif declared.shape[0] == ROWS_AND_ONE:
            tensors[name] = arrays[name][tile.rows.start : tile.rows.stop + 1]
        else:
            tensors[name] = arrays[name]
    return kernel.bind(tile.count, **tensors)


def kernel_code(kernel: Kernel, **weights: Tensor) -> Binder:
    """The code of an action that is one kernel."""
    return Binder(lambda tile, **arrays: [bind_kernel(kernel, tile, arrays | weights)])


def in_small_tiles(code: Callable[..., None]) -> Binder:
    """For a plain form that stands in for a kernel."""

    def bind(tile: GpuTile, **arrays: Any) -> list[Launch]:
        return [NeedsHost(partial(code, part, **arrays)) for part in tile.parts(_PLAIN_TILE)]

    return Binder(bind)


def most_edges_of_a_tile(edge_starts: np.ndarray) -> int:
    """Wherever the tile begins."""
    rows = min(TILE, len(edge_starts) - 1)
    return int((edge_starts[rows:] - edge_starts[: len(edge_starts) - rows]).max())


def _tile_size(sweep: Sweep) -> int:
    if sweep.tiling is Tiling.WHOLE:
        return len(sweep.rows)
    if sweep.tiling is Tiling.EDGES:
        return min(_TILE_FOR_EDGES, len(sweep.rows))
    bytes_per_row = sum(buffer.bytes_for(1) for buffer in _buffers_of(sweep))
    return min(TILE, max(_MOST_TILE_BYTES // max(bytes_per_row, 1), 1), len(sweep.rows))


def _buffers_of(sweep: Sweep) -> list[TileBuffer]:
    arrays = [array for action in sweep.actions for array in action.all_arrays() if isinstance(array, TileBuffer)]
    return list(dict.fromkeys(arrays))


def _tile_buffers(sweep: Sweep) -> dict[TileBuffer, int]:
    """Each with the bytes of its room."""
    tile_size = _tile_size(sweep)
    sizes = {buffer: buffer.bytes_for(tile_size) for buffer in _buffers_of(sweep)}
    return {buffer: size + -size % _ALIGNMENT for buffer, size in sizes.items()}


def scratch_bytes(sweep: Sweep) -> int:
    return sum(_tile_buffers(sweep).values())


def bind_sweep(sweep: Sweep, placement: Placement, scratch: Tensor) -> list[Launch]:
    """The launches of all actions for the first tile, then for the second, and so on. Tile buffers lie in `scratch`."""
    tile_size = _tile_size(sweep)
    buffers = {}
    start = 0
    for buffer, room in _tile_buffers(sweep).items():
        memory = scratch[start : start + buffer.bytes_for(tile_size)]
        buffers[buffer] = memory.view(getattr(torch, buffer.dtype)).view(buffer.shape_for(tile_size))
        start += room

    arrays_of_actions = [placement.tensors(action.arrays) for action in sweep.actions]
    launches = []
    for rows in tiles(sweep.rows, tile_size):
        tile = GpuTile(rows, buffers)
        for action, arrays in zip(sweep.actions, arrays_of_actions, strict=True):
            launches += bind_code(action.code, tile, arrays)
    return launches
