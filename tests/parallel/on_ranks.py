"""Checks that every rank of a torchrun job makes. None of them needs ASE.

Each rank works out what one process would get, and compares its own share with that.
"""

import gc
import sys
import weakref
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist

from examples.transformer import Transformer
from gpcalc import InputError
from gpcalc.nn import Float8, attend, attend_float8
from gpcalc.parallel import Collectives, CooperativeExchange, Groups, build_graph, predict
from tests.graph.all_gather_halo import AllGatherHalo
from tests.parallel.samples import assert_trains_like_one_process, crystal

assert_close = partial(torch.testing.assert_close, rtol=1e-11, atol=1e-11)


def derivatives(loss, leaf, gradient):
    """The gradient, and the Hessian's product with the leaf's cosine."""
    (first,) = gradient(loss, [leaf], create_graph=True)
    return first.detach(), gradient((first * leaf.detach().cos()).sum(), [leaf])[0]


def check_groups(groups, alone):
    world, size = dist.get_world_size(), groups.graph_size
    first = dist.get_rank() // size * size
    assert (groups.data_rank, groups.data_size) == (first // size, world // size)
    assert Collectives(groups).gather(torch.tensor([dist.get_rank()])).tolist() == list(range(first, first + size))
    assert dist.get_process_group_ranks(groups.mesh.get_group("data")) == list(range(groups.graph_rank, world, size))
    assert Collectives(alone).reduce(torch.ones(2)).tolist() == [1, 1]
    for size in (0, 5, 1.0):
        with pytest.raises(InputError, match=f"must divide the world of {world} ranks"):
            Groups(size)


def splits(size):
    return [[7] + [0] * (size - 1), [0, 7] if size == 2 else [2, 0, 5], [3, 4] if size == 2 else [1, 4, 2]]


def check_collectives_with_one_loss(groups, _):
    """Every rank holds the input and computes the whole loss."""
    whole = torch.randn(7, 3, requires_grad=True)
    for counts in [None, *splits(groups.graph_size)]:
        for way in ("gather", "reduce"):
            on = Collectives(groups)
            rows = on.scatter(whole.sin() * whole.sum(), counts).exp()
            assert len(rows) in (
                [counts[groups.graph_rank]] if counts else [7 // groups.graph_size + n for n in (0, 1)]
            )
            found = on.gather(rows, "sliced") if way == "gather" else on.reduce(rows.sum(dim=0), "kept")
            expected = (whole.sin() * whole.sum()).exp()
            expected = expected if way == "gather" else expected.sum(dim=0)
            assert_close(found, expected)
            ours = derivatives(found.cumsum(0).log().sum(), whole, on.gradient)
            assert_close(ours, derivatives(expected.cumsum(0).log().sum(), whole, torch.autograd.grad))


def check_collectives_with_shares(groups, _):
    """Every rank holds some rows, and computes its share of the loss."""
    rank, size, whole = groups.graph_rank, groups.graph_size, torch.randn(7, 3, requires_grad=True)
    destinations = torch.tensor([0, 0, 0, 0, 1, 1, 1])  # so a third rank receives nothing

    def share(rank, rows, gathered, reduced, received):
        return (gathered.cumsum(0) * (rank + 1) * reduced).sin().sum() * (1 + rows.sum()) + received.prod(dim=0).sum()

    for counts in splits(size):
        rows, on = whole.detach().split(counts)[rank].clone().requires_grad_(), Collectives(groups)
        sent = destinations.split(counts)[rank].bincount(minlength=size).tolist()
        on.gather(rows)  # unused
        parts = on.gather(rows.cos()), on.reduce(rows.sum(dim=0)), on.all_to_all(rows.exp(), sent)
        common = whole.cos(), whole.sum(dim=0)
        shares = [share(r, whole.split(counts)[r], *common, whole.exp()[destinations == r]) for r in range(size)]
        assert_close(share(rank, rows, *parts), shares[rank])
        expected = [part.split(counts)[rank] for part in derivatives(sum(shares), whole, torch.autograd.grad)]
        assert_close(list(derivatives(share(rank, rows, *parts), rows, on.gradient)), expected)

    rows, on = torch.ones(2, requires_grad=True), Collectives(groups)
    gathered = on.gather(rows)
    on.tie(gathered.sum() if rank == 0 else torch.zeros(())).backward()
    assert rows.grad.tolist() == [1, 1]
    for dtype in (torch.float8_e4m3fn, torch.bfloat16, torch.bool):
        assert on.gather(torch.ones(rank, 3).to(dtype)).float().sum() == 3 * sum(range(size))
    with pytest.raises(InputError, match="counts must split 2 rows"):
        on.scatter(rows, [1] * (size + 1))


def check_the_halo_against_all_gather(groups, _):
    for atoms in (24, 1):
        graph = build_graph(groups, **crystal(atoms), cutoff=3.0)
        oracle = AllGatherHalo(graph.ids, graph.owned, atoms, graph.halo.link)
        rows = torch.randn(atoms, 2)[graph.ids[: graph.owned]].requires_grad_()
        found = []
        for exchange in (graph.exchange, partial(graph.chain.apply, oracle.extend, oracle.fold)):
            local = exchange(rows.sin())
            loss = (local[graph.senders] * rows[graph.receivers]).exp().sum()
            found.append([local, *derivatives(loss, rows, partial(graph.chain.gradient, retain_graph=True))])
        assert_close(*found)


def check_cooperative_exchange(groups, _):
    rank, size, rng = groups.graph_rank, groups.graph_size, np.random.default_rng(0)
    tables = {"paper": torch.randn(20, 5), "author": torch.randn(9, 2, 3), ("no", "one"): torch.randn(4)}
    owners = {kind: torch.tensor(rng.integers(0, size - (kind == "author"), len(t))) for kind, t in tables.items()}
    held = {kind: (owners[kind] == rank).nonzero()[:, 0].flip(0) for kind in tables}
    wanted = [
        {
            kind: torch.tensor(rng.integers(0, len(tables[kind]), n))
            for kind, n in zip(tables, (50, 30 * r, 0), strict=True)
        }
        for r in range(size)
    ]
    mine, large = wanted[rank], 10**12
    ids = [{kind: large * rows for kind, rows in given.items()} for given in (mine, held)]
    exchange = CooperativeExchange(groups, ids[0], {kind: owners[kind][mine[kind]] for kind in tables}, ids[1])

    def loss(rows):
        return sum((values.sin().cumsum(0) ** 2).sum() for values in rows.values())

    for varied in ("paper", "author"):
        rows = {kind: table[held[kind]].requires_grad_() for kind, table in tables.items()}
        on, meter = Collectives(groups), groups._link.meter
        meter.reset()
        fetched = exchange(rows, on)
        assert_close(fetched, {kind: table[mine[kind]] for kind, table in tables.items()})
        distinct = sum(tables[k][0].nbytes * int((owners[k][w[k].unique()] == rank).sum()) for w in wanted for k in w)
        assert (meter.collectives, meter.bytes_sent) == (1, distinct)

        whole = tables | {varied: tables[varied].clone().requires_grad_()}
        total = sum(loss({kind: whole[kind][needed[kind]] for kind in whole}) for needed in wanted)
        expected = [part[held[varied]] for part in derivatives(total, whole[varied], torch.autograd.grad)]
        assert_close(list(derivatives(loss(fetched), rows[varied], on.gradient)), expected)

    single = CooperativeExchange(groups, mine["paper"], owners["paper"][mine["paper"]], held["paper"])
    assert_close(single(tables["paper"][held["paper"]], Collectives(groups)), tables["paper"][mine["paper"]])
    with pytest.raises(InputError, match="one row for each owned id"):
        single(torch.zeros(99, 5), Collectives(groups))
    for needed, owner, message in [(77, 1, "on rank 1: .* id 77"), (0, 9, "on rank 0: owners must be ranks")]:
        with pytest.raises(InputError, match=message):  # one rank's mistake stops all
            CooperativeExchange(
                groups, *torch.tensor([[needed], [owner]] if rank == 0 else [[], []]).long(), held["paper"]
            )


def check_attention(groups, alone):
    """With dropout, which must not depend on the partition."""
    tensors = torch.randn(4, 24, 3, 5)

    def run(groups, kernels, dtype):
        graph = build_graph(groups, **crystal(24), cutoff=4.5, kernels=kernels)
        ids, lengths = graph.ids[: graph.owned], graph.vectors.detach().norm(dim=1)
        options = {"bias": lengths[:, None].expand(-1, 3), "envelope": 1 - lengths / 4.5, "dropout": 0.3, "seed": 7}
        if dtype == torch.float8_e4m3fn:
            scaled = [Float8.quantise(tensor, largest=4.0) for tensor in tensors[:3]]
            output, backward = attend_float8(*(Float8(x.data[ids], x.scale) for x in scaled), graph, **options)
            *gradients, _, _, largest = backward(tensors[3, ids])
        else:
            leaves, largest = [tensor[ids].to(dtype).requires_grad_() for tensor in tensors[:3]], ()
            output = attend(*leaves, graph, **options)
            gradients = graph.chain.gradient((output * tensors[3, ids]).sum(), leaves)
        return ids, torch.stack([output, *gradients], dim=1).double(), largest

    for dtype, tolerance in ((torch.float64, 1e-12), (torch.bfloat16, 2**-7), (torch.float8_e4m3fn, 1e-5)):
        order, expected, overall = run(alone, "plain", dtype)
        for kernels in ("fused", "plain"):
            ids, found, largest = run(groups, kernels, dtype)
            torch.testing.assert_close(found, expected[order.argsort()][ids], rtol=tolerance, atol=tolerance)
            assert largest == pytest.approx(overall, rel=1e-5)


def check_training(groups, alone):
    assert_trains_like_one_process(Transformer((8, 29), width=12, heads=3, dropout=0.2), groups, alone)


def check_mistakes_and_leaks(groups, _):
    sample = crystal(24)
    with pytest.raises(InputError, match="different structures"):
        build_graph(groups, **crystal(24, seed=groups.graph_rank), cutoff=3.0)
    sample["positions"][1] = sample["positions"][0]
    with pytest.raises(InputError, match="atoms 0 and 1 are at the same point"):
        build_graph(groups, **sample, cutoff=3.0)

    graph = build_graph(groups, **crystal(24), cutoff=4.6)
    predict(Transformer(), graph).forces.square().sum().backward()
    survivor = weakref.ref(graph.vectors)
    del graph
    gc.collect()
    assert survivor() is None


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    groups, alone = Groups(int(sys.argv[1])), Groups(1)
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            torch.manual_seed(0)
            check(groups, alone)
            print(name, flush=True)
    assert "ase" not in sys.modules
    dist.destroy_process_group()
