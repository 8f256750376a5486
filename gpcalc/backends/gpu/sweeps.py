"""Running actions on tiles on a GPU. Tiles are large, and serve only to bound the memory."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Sweep, Tiling
from gpcalc.kernels.signature import TileBuffer
from gpcalc.nn.recompute import tiles

TILE = 16384  # atoms whose wide rows exist at once


class GpuTile:
    """Consecutive rows. A tile buffer is allocated when it is first used, and freed with the tile."""

    def __init__(self, rows: slice, device: torch.device) -> None:
        self.rows = rows
        self._device = device
        self._buffers: dict[TileBuffer, Tensor] = {}

    def of(self, rows: Tensor | TileBuffer) -> Tensor:
        if not isinstance(rows, TileBuffer):
            return rows[self.rows]
        if rows not in self._buffers:
            shape = rows.shape_for(self.rows.stop - self.rows.start)
            self._buffers[rows] = torch.empty(shape, dtype=getattr(torch, rows.dtype), device=self._device)
        return self._buffers[rows]


def bind_sweep(sweep: Sweep, placement: Placement, device: torch.device) -> Callable[[], None]:
    """The function that queues all the actions for the sweep's first tile, then for its second, and so on."""
    actions = [partial(action.code, **placement.tensors(action.arrays)) for action in sweep.actions]
    tile_size = len(sweep.rows) if sweep.tiling is Tiling.WHOLE else TILE

    def run() -> None:
        for rows in tiles(sweep.rows, tile_size):
            tile = GpuTile(rows, device)
            for action in actions:
                action(tile)

    return run
