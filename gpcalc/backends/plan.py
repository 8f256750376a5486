"""A plan: the work of a layer, or of a whole step, as data.

Nothing is computed while a plan is written. A back end compiles it once, and can then replay it any number of times.

- A *tile* is a range of consecutive rows, which are usually atoms.
- An *action* is one piece of work on a tile, such as one launch of a kernel, with the arrays that it uses.
- A *sweep* takes tile after tile, and runs a list of actions on each. One action hands its result to the next in a
  tile buffer, so wide intermediate rows, such as the messages, never exist for all atoms at once.
- A *plan* is a list of sweeps, and of the starts and finishes of exchanges with other ranks.

The arrays between sweeps are `Buffer`s, which have no memory yet. `placement.py` gives them some.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.signature import TileBuffer
from gpcalc.transport.link import Link


class Buffer:
    """Stands for a contiguous array that a plan fills. It is sliced and viewed as a tensor is.

    Attributes:
        whole: The buffer of which this one is a part, or else this one.
        offset: The bytes from the start of `whole` to the start of this one.
        may_replace: An array of the same shape. If the sweep that first fills this buffer is the last to read that
            one, the two get the same memory. That sweep must write a tile's rows only after it has read them.
    """

    def __init__(self, shape: Sequence[int], dtype: torch.dtype, whole: Buffer | None = None, offset: int = 0) -> None:
        self.shape = tuple(shape)
        self.dtype = dtype
        self.nbytes = math.prod(shape) * dtype.itemsize
        self.offset = offset
        self.may_replace: Array | None = None
        self._whole = whole

    @property
    def whole(self) -> Buffer:
        return self if self._whole is None else self._whole

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> Buffer:
        start, stop, _ = rows.indices(len(self))
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        return Buffer((stop - start, *self.shape[1:]), self.dtype, self.whole, self.offset + start * row_bytes)

    def view(self, *shape: int) -> Buffer:
        assert math.prod(shape) == math.prod(self.shape)
        return Buffer(shape, self.dtype, self.whole, self.offset)


Array = Tensor | Buffer  # a tensor is an input or a constant, and the plan keeps its address
Rows = Tensor | Buffer | TileBuffer  # one row for each atom: of all atoms, or of the current tile alone


class Tile(Protocol):
    """The rows that an action works on."""

    @property
    def rows(self) -> slice:
        """Which they are."""

    def of(self, rows: Tensor | TileBuffer) -> Tensor:
        """This tile's part of `rows`, to read or to write."""


@dataclass(slots=True, eq=False)
class Action:
    """One piece of work on a tile.

    Attributes:
        phase: Under which the report books its time.
        code: A kernel of the back end, or a Python function `code(tile, **arrays)` that gets tensors for buffers.
        arrays: Its arguments by name. They must include every buffer that it uses.
        before_run: A thread takes several tiles at once, which are a *run*. This comes before the first of them.
        after_run: This comes after the last. It runs for one run at a time, in the order of the runs.
    """

    phase: str
    code: Any
    arrays: dict[str, Any]
    before_run: Action | None = None
    after_run: Action | None = None

    def all_arrays(self) -> Iterator[Any]:
        for action in (self, self.before_run, *self.closings()):
            if action is not None:
                yield from action.arrays.values()

    def closings(self) -> list[Action]:
        """Its `after_run`, that one's own, and so on."""
        return [] if self.after_run is None else [self.after_run, *self.after_run.closings()]


class Tiling(enum.Enum):
    """What the actions of a sweep are like. From that, a back end chooses its tiles."""

    ATOMS = enum.auto()  # no row reads another
    RECEIVERS = enum.auto()  # rows read their senders' rows, and have wide tile buffers
    EDGES = enum.auto()  # the same, with so much work for each edge that a few receivers are worth a tile
    WHOLE = enum.auto()  # the rows depend on each other, so all are one tile


class Sweep(NamedTuple):
    rows: range
    actions: Sequence[Action]
    tiling: Tiling


@dataclass(eq=False)
class Exchange:
    """An all-to-all. The fields are the arguments of `Link.start_all_to_all`."""

    sent: Array
    send_counts: list[int]
    received: Array
    receive_counts: list[int]


class Start(NamedTuple):
    exchange: Exchange


class Finish(NamedTuple):
    exchange: Exchange


Entry = Sweep | Start | Finish


class Plan:
    """The entries, in the order in which they run, for one rank. `structure_starts` is as in `GraphArrays`."""

    def __init__(self, workspace: Workspace, link: Link, structure_starts: np.ndarray | None = None) -> None:
        self.structure_starts = structure_starts
        self.workspace = workspace
        self.link = link
        self.entries: list[Entry] = []

    def sweep(self, rows: range, actions: Sequence[Action], tiling: Tiling = Tiling.ATOMS) -> None:
        if rows:
            self.entries.append(Sweep(rows, actions, tiling))

    def start(self, exchange: Exchange) -> None:
        """Every rank's plan must have the same exchanges. Only one may be under way at a time."""
        if self.link.size > 1:
            self.entries.append(Start(exchange))

    def finish(self, exchange: Exchange) -> None:
        if self.link.size > 1:
            self.entries.append(Finish(exchange))
