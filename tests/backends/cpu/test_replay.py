"""The native replay of a plan: its tiles, its threads, the order in which it closes runs, and its errors."""

import time

import numpy as np
import pytest
import torch

from gpcalc.backends import chores
from gpcalc.backends.choice import backend_for, make_workspace
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Buffer, Plan, Tiling
from gpcalc.graph.workspace import CPU
from gpcalc.kernels.signature import ROWS, SignatureError, TileBuffer
from gpcalc.transport.link import Link

BACKEND = backend_for(CPU)


def new_plan(threads):
    workspace = make_workspace(fused=True, threads=threads)
    return Plan(workspace, Link(None, workspace.meter))


def compiled(plan):
    return BACKEND.compile(plan, Placement(plan, results=[]))


@pytest.mark.parametrize("threads", [1, 4])
@pytest.mark.parametrize("tiling", Tiling)
def test_kernels_and_python_hand_rows_on_through_tile_buffers_and_buffers(threads, tiling):
    inputs, outputs = torch.rand(1000, 11), torch.zeros(1000, 11)
    in_tile, between = TileBuffer("in tile", (ROWS, 11), "float32"), Buffer((1000, 11), torch.float32)

    def double(tile, rows):
        tile.of(rows).mul_(2)

    plan = new_plan(threads)
    first = BACKEND.chore("other", chores.copy, source=inputs, target=in_tile)
    last = BACKEND.chore("other", chores.copy, source=in_tile, target=between)
    plan.sweep(range(1000), [first, Action("dense", double, {"rows": in_tile}), last], tiling)
    backwards = torch.arange(999, -1, -1)  # so this sweep needs all of the one before it
    plan.sweep(range(7, 990), [BACKEND.chore("other", chores.gather, table=between, indices=backwards, target=outputs)])
    replay = compiled(plan)
    for _ in range(3):
        inputs.add_(1)
        replay()
        assert torch.equal(outputs[7:990], 2 * inputs.flip(0)[7:990])
    assert not outputs[:7].any() and not outputs[990:].any()


def test_runs_are_closed_in_order_and_one_at_a_time_whatever_the_timing():
    delays = np.random.default_rng(0).exponential(0.002, 5000)
    opened, closed = set(), []

    def work(tile):
        time.sleep(delays[tile.rows.start])

    def close(tile):
        so_far = len(closed)
        time.sleep(delays[tile.rows.stop - 1])
        assert tile.rows.start in opened and len(opened) - so_far <= 8  # there are two parcels for each thread
        closed[so_far:] = [tile.rows]

    plan = new_plan(threads=4)
    opening = Action("dense", lambda tile: opened.add(tile.rows.start), {})
    plan.sweep(range(5000), [Action("dense", work, {}, opening, Action("dense", close, {}))], Tiling.RECEIVERS)
    compiled(plan)()
    assert len(closed) > 20 and [row for rows in closed for row in range(rows.start, rows.stop)] == list(range(5000))


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_error_in_python_comes_through_and_leaves_the_plan_usable(error):
    failing, done = [True], torch.zeros(500)

    def work(tile):
        if failing and tile.rows.start > 100:
            raise error
        done[tile.rows] = len(failing) + 1

    plan = new_plan(threads=3)
    plan.sweep(range(500), [Action("dense", work, {})], Tiling.RECEIVERS)
    replay = compiled(plan)
    with pytest.raises(error):
        replay()
    failing.clear()
    replay()
    assert (done == 1).all()


def test_a_sweep_past_the_end_of_an_array_is_refused_before_it_runs():
    plan = new_plan(threads=1)
    plan.sweep(range(301), [BACKEND.chore("other", chores.zero, target=torch.ones(300, 2))])
    with pytest.raises(SignatureError, match="an array has only 300"):
        compiled(plan)
