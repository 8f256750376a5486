"""Structures and a loss for training, without ASE. Run as a module, it checks the fine-tuning of SevenNet-0."""

import copy
import sys

import numpy as np
import torch
from torch.nn.parallel import DistributedDataParallel

from gpcalc.parallel import Groups, build_graph, predict


def crystal(atoms, seed=0):
    rng, cell = np.random.default_rng(seed), np.array([[13.2, 0, 0], [0.5, 4.4, 0], [-0.3, 0.6, 4.4]])
    sites = (np.indices((6, 2, 2)).reshape(3, -1).T + rng.uniform(-0.1, 0.1, (24, 3))) / (6, 2, 2)
    return {"numbers": rng.choice([8, 29], atoms), "positions": sites[:atoms] @ cell, "cell": cell, "pbc": True}


def loss(model, cutoff, groups, atoms, seed):
    graph = build_graph(groups, **crystal(atoms, seed), cutoff=cutoff)
    found, labels = predict(model, graph), torch.from_numpy(np.random.default_rng(seed).normal(size=(atoms, 3)))
    forces = graph.sum((found.forces - labels[graph.ids[: graph.owned]]).square().sum())
    return (found.energy / atoms - 1) ** 2 + forces / atoms + 100 * (found.stress - 0.1).square().sum()


def assert_trains_like_one_process(model, groups, alone, sizes=(24, 1, 7), step=1e-5):
    """Gradients under DDP equal one process's, which equal finite differences. With one atom, ranks are empty."""

    def mean_loss(model, atoms):
        losses = []
        for seed in range(groups.data_size):
            buffers = [buffer.clone() for buffer in model.buffers()]
            losses.append(loss(model, model.cutoff, alone, atoms, seed))
            for buffer, before in zip(model.buffers(), buffers, strict=True):  # every replica draws the same dropout
                buffer.data = before
        return sum(losses) / len(losses)

    parallel = DistributedDataParallel(model)
    for atoms in sizes:
        twin = copy.deepcopy(model)
        trained = [parameter for parameter in twin.parameters() if parameter.requires_grad]
        expected = torch.autograd.grad(mean_loss(twin, atoms), trained)
        parallel.zero_grad()
        loss(parallel, model.cutoff, groups, atoms, groups.data_rank).backward()
        found = tuple(parameter.grad for parameter in model.parameters() if parameter.requires_grad)
        torch.testing.assert_close(found, expected, rtol=0, atol=1e-9)

    directions = [
        torch.randn_like(parameter) * parameter.detach().std(correction=0).clamp(min=0.01) for parameter in trained
    ]
    ends = []
    for move in (step, -2 * step):
        with torch.no_grad():
            for parameter, direction in zip(trained, directions, strict=True):
                parameter += move * direction
        ends.append(mean_loss(twin, atoms).item())
    slope = sum((gradient * direction).sum() for gradient, direction in zip(found, directions, strict=True)).item()
    assert abs(slope) > 1e-3 and abs((ends[0] - ends[1]) / (2 * step) - slope) < 1e-6 * abs(slope)


if __name__ == "__main__":
    from gpcalc.catalogue.source import resolve_model
    from gpcalc.models.load import load_model

    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    torch.set_flush_denormal(True)
    groups, alone = Groups(int(sys.argv[1])), Groups(1)
    network = load_model(resolve_model("sevennet-0"), torch.float64)
    network.blocks[:2].requires_grad_()  # the frozen blocks after these stay fused
    assert_trains_like_one_process(network, groups, alone, sizes=(1, 7))
    print("fine-tuned")
    torch.distributed.destroy_process_group()
