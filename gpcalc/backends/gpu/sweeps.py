"""Running actions on tiles on a GPU. Tiles are large, and serve only to bound the memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalc.backends.base import Action, Rows
from gpcalc.graph.graph import Graph
from gpcalc.kernels.signature import TileBuffer
from gpcalc.nn.recompute import tiles

TILE = 16384  # atoms whose wide rows exist at once


class GpuTile:
    """Consecutive atoms. A tile buffer is allocated when it is first used, and freed with the tile."""

    def __init__(self, atoms: slice, device: torch.device) -> None:
        self.atoms = atoms
        self._device = device
        self._buffers: dict[TileBuffer, Tensor] = {}

    def of(self, rows: Rows) -> Tensor:
        if not isinstance(rows, TileBuffer):
            return rows[self.atoms]
        if rows not in self._buffers:
            shape = rows.shape_for(self.atoms.stop - self.atoms.start)
            self._buffers[rows] = torch.empty(shape, dtype=getattr(torch, rows.dtype), device=self._device)
        return self._buffers[rows]


def run_tiles(graph: Graph, actions: Sequence[Action], atoms: range) -> None:
    """Queue all the actions for the first tile of `atoms`, then for the second, and so on."""
    for part in tiles(atoms, TILE):
        tile = GpuTile(part, graph.workspace.device)
        for action in actions:
            action.run(tile)


def sweep_atoms(graph: Graph, actions: Sequence[Action]) -> None:
    """Run actions on all owned atoms."""
    run_tiles(graph, actions, range(graph.owned))
