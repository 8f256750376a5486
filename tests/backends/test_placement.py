"""Buffers share their memory exactly when they may."""

import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpcalc.backends.choice import make_workspace
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Buffer, Plan
from gpcalc.transport.link import Link


def plan_of(arrays_by_sweep):
    workspace = make_workspace(fused=True)
    plan = Plan(workspace, Link(None, workspace.meter))
    for arrays in arrays_by_sweep:
        plan.sweep(range(1), [Action("dense", None, dict(enumerate(arrays)))])
    return plan


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 7), st.integers(0, 7), st.booleans()), max_size=12))
def test_a_buffer_keeps_its_values_from_its_first_use_to_its_last(descriptions):
    """The last use names only a part of it. A result keeps its values to the end."""
    sweeps = [[] for _ in range(8)]
    buffers = []
    for rows, one, other, is_result in descriptions:
        buffer = Buffer((rows, 3), torch.float64)
        sweeps[min(one, other)].append(buffer)
        sweeps[max(one, other)].append(buffer[rows // 2 :])
        buffers.append((buffer, min(one, other), 7 if is_result else max(one, other), is_result))
    placement = Placement(plan_of(sweeps), results=[buffer for buffer, *_, is_result in buffers if is_result])

    for now in range(8):
        for label, (buffer, first, _, _) in enumerate(buffers):
            if first == now:
                placement.tensor(buffer).fill_(label)
        for label, (buffer, first, last, _) in enumerate(buffers):
            if first <= now <= last:
                assert (placement.tensor(buffer) == label).all()


def test_a_chain_of_buffers_needs_room_for_two():
    buffers = [Buffer((64, 4), torch.float32) for _ in range(10)]
    placement = Placement(plan_of(itertools.pairwise(buffers)), results=[])
    assert placement.block_bytes == 2 * buffers[0].nbytes


def test_parts_and_views_lie_where_a_tensors_would():
    buffer = Buffer((10, 6), torch.int32)
    placement = Placement(plan_of([[buffer]]), results=[])
    whole = placement.tensor(buffer).copy_(torch.arange(60).view(10, 6))
    assert torch.equal(placement.tensor(buffer[3:][2:5].view(9, 2)[1:]), whole[3:][2:5].view(9, 2)[1:])
