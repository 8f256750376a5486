"""How threads add to senders' gradients with no race, no copy of the whole array, and the same result each time.

A thread takes a compact run of receivers, sums into a buffer with one row per distinct sender, and hands
that in. Buffers are added to the shared array in the order of the runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.private_sums import generate_commit, generate_numbering
from gpcalc.kernels.signature import ROWS, TileBuffer, dtype_name
from gpcalc.runtime.team import Member, Scratch

# These lie in a run's parcel: the scratch memory that it hands in.
_DISTINCT = TileBuffer("distinct senders", (ROWS,), "int32")
_DISTINCT_COUNT = TileBuffer("distinct count", (1,), "int32")
_SUMS = "sums"


class SenderSums(NamedTuple):
    """Where a run adds the gradients of its senders."""

    array: Tensor | np.ndarray
    rows: Tensor  # [edges], int32: the row of `array` that each edge of the run adds to


def sum_to_senders(
    work: Callable[[Member, range, SenderSums], None], runs: Sequence[range], shared: Tensor, graph: Graph
) -> None:
    """Call `work(member, run, sums)` for each run of receivers. All that they add to `sums` ends up in `shared`."""
    team = graph.workspace.team
    if team.size == 1:
        team.run(lambda member, run: work(member, run, SenderSums(shared, graph.senders32)), runs)
        return

    dtype = dtype_name(shared.dtype)
    row_shape = shared.shape[1:]
    row_width = math.prod(row_shape)
    slots = graph.workspace.empty(graph.senders32.shape, torch.int32)
    number_senders = load_kernel(generate_numbering, dtype).bind(
        senders=graph.senders32,
        slots=slots,
        distinct=_DISTINCT,
        distinct_count=_DISTINCT_COUNT,
        slot_of_atom=TileBuffer("slot of atom", (len(shared),), "int32"),
    )
    add_to_shared = load_kernel(generate_commit, dtype, row_width).bind(
        distinct=_DISTINCT, private=TileBuffer(_SUMS, (ROWS, row_width), dtype), shared=shared.flatten(1)
    )

    def fill(member: Member, run: range, parcel: Scratch) -> None:
        first_edge = int(graph.host_starts[run.start])
        number_senders(first_edge, int(graph.host_starts[run.stop]) - first_edge, parcel)
        count = _distinct_count(parcel)
        size = count * row_width * shared.element_size()
        parcel(_SUMS, size)  # zero when new, and left zero by each commit
        sums = parcel.array(_SUMS)[:size].view(dtype).reshape(count, *row_shape)
        work(member, run, SenderSums(sums, slots))

    def commit(parcel: Scratch) -> None:
        add_to_shared(0, _distinct_count(parcel), parcel)

    team.run_and_commit(fill, commit, runs)


def _distinct_count(parcel: Scratch) -> int:
    return int(parcel.array(_DISTINCT_COUNT.name)[:4].view(np.int32)[0])
