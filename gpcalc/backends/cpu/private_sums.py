"""How threads add to senders' gradients with no race, no copy of the whole array, and the same result each time.

A thread takes a compact run of receivers, sums into a buffer with one row per distinct sender, and hands
that in. Buffers are added to the shared array in the order of the runs.
"""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.private_sums import generate_commit, generate_numbering
from gpcalc.runtime.team import Member, Scratch

Sweep = Callable[[Member, range, tuple[int, int]], None]


def sum_to_senders(sweep: Sweep, runs: Sequence[range], shared: Tensor, graph: Graph) -> None:
    """Run `sweep(member, run, (address of rows to add to, address of each edge's row))`, adding to `shared`."""
    team, senders = graph.workspace.team, graph.senders32.data_ptr()
    if team.size == 1:
        team.run(lambda member, run: sweep(member, run, (shared.data_ptr(), senders)), runs)
        return
    dtype, row_bytes = dtype_name(shared.dtype), shared.shape[1] * shared.element_size()
    number, add = load_kernel(generate_numbering, dtype).call, load_kernel(generate_commit, dtype, shared.shape[1]).call

    def fill(member: Member, run: range, parcel: Scratch) -> None:
        edges = range(*graph.edge_starts.numpy()[[run.start, run.stop]].tolist())
        slots, distinct = member.scratch("slots", 4 * len(edges)), parcel("distinct", 4 * len(edges) + 8)
        number(len(edges), senders + 4 * edges.start, slots, distinct, member.scratch("atoms", 4 * len(shared)))
        rows = int(parcel.array("distinct")[:4].view(np.int32)[0])
        sweep(member, run, (parcel("sums", rows * row_bytes), slots - 4 * edges.start))

    team.run_and_commit(fill, lambda parcel: add(parcel("distinct", 0), parcel("sums", 0), shared.data_ptr()), runs)
