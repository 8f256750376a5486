"""How threads add to senders' gradients with no race, no copy of the whole array, and the same result each time.

A thread takes a compact run of receivers, and sums into a parcel with one row per distinct sender. Parcels are added
to the shared array in the order of the runs.
"""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.cpu.sweeps import LONGEST_RUN
from gpcalc.backends.plan import Action, Array, Buffer
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.private_sums import generate_commit, generate_numbering
from gpcalc.kernels.signature import TileBuffer, dtype_name


def summing_to_senders(
    action: Action, name: str, shared: Array, edge_starts: Array, senders: Array, edge_bounds: np.ndarray, threads: int
) -> Action:
    """Complete an action whose kernel adds, for each edge, to the row `sum_rows[edge]` of its argument `name`.

    All that it adds ends up in the sender's row of `shared`. `edge_bounds` is as in `GraphArrays`.
    """
    if threads == 1:
        return Action(action.phase, action.code, action.arrays | {name: shared, "sum_rows": senders})

    dtype = dtype_name(shared.dtype)
    row_width = math.prod(shared.shape[1:])
    run_length = min(LONGEST_RUN, len(edge_bounds) - 1)
    most_edges = (edge_bounds[run_length:] - edge_bounds[: len(edge_bounds) - run_length]).max()
    room = min(len(shared), int(most_edges)) + 1  # far more than is used, but untouched pages cost nothing
    slots = Buffer(senders.shape, torch.int32)
    distinct = {
        "distinct": TileBuffer("distinct", (room,), "int32", in_parcel=True),
        "distinct_count": TileBuffer("distinct count", (1,), "int32", in_parcel=True),
    }
    slot_of_atom = TileBuffer("slot of atom", (len(shared),), "int32", in_parcel=True)
    sums = TileBuffer("sums", (room, *shared.shape[1:]), dtype, in_parcel=True)  # each commit leaves them zero

    numbering = {"edge_starts": edge_starts, "senders": senders, "slots": slots, "slot_of_atom": slot_of_atom}
    commit = {"private": sums._replace(shape=(room, row_width)), "shared": shared.view(len(shared), row_width)}
    return Action(
        action.phase,
        action.code,
        action.arrays | {name: sums, "sum_rows": slots},
        before_run=Action(action.phase, load_kernel(generate_numbering, dtype), numbering | distinct),
        after_run=Action(action.phase, load_kernel(generate_commit, dtype, row_width), commit | distinct),
    )


def summing_to_table(action: Action, name: str, shared: Tensor, threads: int) -> Action:
    """Complete an action whose kernel may add to any row of its argument `name`. A parcel holds a whole copy."""
    if threads == 1:
        return replace(action, arrays=action.arrays | {name: shared})
    dtype = dtype_name(shared.dtype)
    sums = TileBuffer("table sums", tuple(shared.shape), dtype, in_parcel=True)
    rows = {"distinct": np.arange(len(shared), dtype=np.int32), "distinct_count": np.array([len(shared)], np.int32)}
    commit = Action(
        action.phase, load_kernel(generate_commit, dtype, shared.shape[1]), rows, after_run=action.after_run
    )
    commit.arrays |= {"private": sums, "shared": shared}
    return replace(action, arrays=action.arrays | {name: sums}, after_run=commit)
