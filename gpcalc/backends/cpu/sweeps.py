"""Running actions on tiles, with the threads of a team.

A thread takes a *run* of consecutive atoms, and works through it tile by tile. Tile buffers lie in the thread's own
scratch memory, and a tile is small enough for them to stay in its cache from one action to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gpcalc.backends.base import Action, Rows
from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.cpu.linear import MOST_ROWS
from gpcalc.kernels.signature import TileBuffer
from gpcalc.runtime.team import Member, Scratch

GRAIN = 12  # rows that the linear kernel takes at once, so runs are multiples of it


@dataclass(slots=True)
class CpuTile:
    """Consecutive atoms, and the scratch memory of the thread that works on them."""

    first: int
    size: int
    scratch: Scratch

    def of(self, rows: Rows) -> Tensor:
        if not isinstance(rows, TileBuffer):
            return rows[self.first : self.first + self.size]
        needed = rows.bytes_for(self.size)
        self.scratch(rows.name, needed)  # which makes the room
        memory = self.scratch.array(rows.name)[:needed]
        return torch.from_numpy(memory.view(rows.dtype).reshape(rows.shape_for(self.size)))


def launch_action(phase: str, kernel: Kernel) -> Action:
    """The action that launches a kernel whose arrays are all bound."""
    return Action(phase, lambda tile: kernel(tile.first, tile.size, tile.scratch))


def run_tiles(member: Member, run: range, tile_size: int, actions: Sequence[Action]) -> None:
    """On one thread: all the actions on the run's first tile, then on its second, and so on."""
    for first in run[::tile_size]:
        tile = CpuTile(first, min(tile_size, run.stop - first), member.scratch)
        for action in actions:
            action.run(tile)
            member.lap(action.phase)


def sweep_atoms(graph: Graph, actions: Sequence[Action]) -> None:
    """Run actions on all owned atoms. No atom reads another's rows, so a run need not be longer than a tile."""
    team = graph.workspace.team

    def work(member: Member, run: range) -> None:
        run_tiles(member, run, MOST_ROWS, actions)

    team.run(work, team.split(range(graph.owned), grain=4 * GRAIN, longest=MOST_ROWS))
