"""Small models on the model contract: one with a dense twin, and some that misbehave on request.

Every rank that runs one imports this file, so it imports little that a rank has not loaded anyway.
"""

import os
import signal
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tests.graph.all_gather_halo import AllGatherHalo

CUTOFF = 3.5


def toy_energies(numbers, receivers, senders, vectors, owned, exchange):
    """Two rounds of messages, with a directional term and an envelope that is not zero beyond the cutoff."""
    lengths = vectors.norm(dim=1)
    weights = (1 - lengths / CUTOFF) ** 4 * numbers[senders].to(vectors.dtype).sqrt()
    dipoles = vectors.new_zeros(owned, 3).index_add(0, receivers, weights[:, None] * vectors)
    messages = weights * (1 + torch.sin((exchange(dipoles)[senders] * vectors).sum(dim=1)))
    return vectors.new_zeros(owned).index_add(0, receivers, messages) - numbers[:owned]


def dense_toy_results(atoms):
    """What a calculator must give for Toy: brute-force edges, one process, and a loop over edges."""
    from tests.helpers import brute_force_edges

    rows, vectors = brute_force_edges(atoms, CUTOFF)
    leaf = torch.tensor(vectors, requires_grad=True)
    indices = torch.tensor(rows[:, 0]), torch.tensor(rows[:, 1])
    energies = toy_energies(torch.tensor(atoms.numbers), *indices, leaf, len(atoms), lambda x: x)
    (slopes,) = torch.autograd.grad(energies.sum(), leaf)
    forces, virials = np.zeros((len(atoms), 3)), np.zeros((len(atoms), 3, 3))
    for (receiver, sender, *_), vector, slope in zip(rows, vectors, slopes.numpy(), strict=True):
        forces[receiver] += slope
        forces[sender] -= slope
        for end in (receiver, sender):
            virials[end] += (np.outer(vector, slope) + np.outer(slope, vector)) / 4
    found = {"energy": energies.sum().item(), "energies": energies.detach().numpy(), "forces": forces}
    if atoms.cell.volume:
        stresses = virials[:, [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]] / atoms.cell.volume
        found |= {"stress": stresses.sum(axis=0), "stresses": stresses}
    return found


class Toy(torch.nn.Module):
    """atoms.info["do"] = (method, *arguments) is run by the rank that owns atom 0, before the energies.

    atoms.info["dump"] names a folder into which every rank writes its graph.
    """

    cutoff = CUTOFF
    elements = range(1, 90)
    info_keys = ("charge", "do", "dump")

    def prepare(self, composition, info):
        self.charge_per_atom = info.get("charge", 0) / max(sum(composition.values()), 1)

    def forward(self, graph):
        if "dump" in graph.info:
            edges = torch.column_stack([graph.ids[graph.receivers], graph.ids[graph.senders], graph.shifts])
            np.savez(Path(graph.info["dump"], str(os.getpid())), edges=edges, ids=graph.ids, owned=graph.owned)
        offset = None
        if "do" in graph.info and 0 in graph.ids[: graph.owned]:
            method, *arguments = graph.info["do"]
            offset = getattr(self, method)(graph, *arguments)
        parts = graph.numbers, graph.receivers, graph.senders, graph.vectors, graph.owned, graph.exchange
        return toy_energies(*parts) + self.charge_per_atom + (offset or 0)

    def signal_once(self, _, marker, number):
        if not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), number)

    def die(self, _):
        print("last words")
        os.kill(os.getpid(), signal.SIGABRT)

    def fail(self, _):
        raise KeyError("no such layer")

    def allocate(self, _):
        torch.empty(2**60, dtype=torch.uint8)

    def exchange_alone(self, graph):
        graph.exchange(torch.zeros(graph.owned, 7))

    def sum_alone(self, graph):
        graph.sum(torch.zeros(1))

    def give_nan(self, _):
        return float("nan")

    def chatter(self, _):
        for _ in range(5000):
            print("x" * 1000)

    def warn(self, _):
        warnings.warn("extrapolating", stacklevel=1)

    def compute_for(self, _, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            torch.ones(200, 200) @ torch.ones(200, 200)

    def hang(self, _, marker):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        Path(marker).touch()
        time.sleep(1000)


class Scripted(Toy):
    """atoms.info["script"] = (folder, {count: (method, *arguments)}) says what happens at which evaluation.

    The rank that owns atom 0 counts the evaluations in a file, so the count goes on when that rank is replaced.
    """

    info_keys = ("script",)

    def forward(self, graph):
        offset = None
        if "script" in graph.info and 0 in graph.ids[: graph.owned]:
            folder, actions = graph.info["script"]
            with Path(folder, "evaluations").open("a") as file:
                file.write(".")
                count = file.tell()
            if count in actions:
                method, *arguments = actions[count]
                offset = getattr(self, method)(graph, *arguments)
        return super().forward(graph) + (offset or 0)

    def signal(self, _, pid, number):
        os.kill(pid or os.getpid(), number)

    def throw(self, graph):
        return 1e9 * graph.vectors[0, 0]

    def signal_and_hang(self, _, pid, number):
        os.kill(pid, number)
        time.sleep(1000)


class Exchanges(Toy):
    """Toy plus a term from a sum over ranks, on the halo or on all-gather."""

    info_keys = ("all_gather",)

    def forward(self, graph):
        oracle = AllGatherHalo(graph.ids, graph.owned, graph.total_atoms, graph.halo.link)
        labels = graph.ids[: graph.owned, None, None] * torch.tensor([[1, 2], [3, 4]]).to(graph.ids.device)
        assert torch.equal(graph.exchange(labels), oracle.extend(labels))
        graph.exchange(graph.vectors.sum().expand(graph.owned))  # an unused exchange must not hang the reverse pass
        if graph.info["all_gather"]:
            graph.exchange = partial(graph.chain.apply, oracle.extend, oracle.fold)
        energies = super().forward(graph)
        return energies * torch.cos(graph.sum(energies.sum()) / graph.total_atoms)


class Nothing(torch.nn.Module):
    """No energy at all, so that only dispersion is left."""

    cutoff = 3.0
    elements = range(1, 119)

    def forward(self, graph):
        return graph.vectors.new_zeros(graph.owned)


class SoftSpheres(torch.nn.Module):
    """The repulsive part of argon's Lennard-Jones potential, which makes a simple liquid."""

    cutoff = 3.4 * 2 ** (1 / 6)
    elements = (18,)

    def forward(self, graph):
        sixth_power = (3.4 / graph.vectors.norm(dim=1)) ** 6
        pair_energies = 0.0103 * (2 * sixth_power - 1) ** 2
        return graph.vectors.new_zeros(graph.owned).index_add(0, graph.receivers, pair_energies / 2)


class NeverLoads(Toy):
    def __setstate__(self, state):
        time.sleep(1000)


class Springs(torch.nn.Module):
    """A harmonic bond between atoms 0 and 1, between 2 and 3, and so on."""

    cutoff = 3.0
    elements = range(1, 90)

    def __init__(self, stiffness=5.0, length=1.2):
        super().__init__()
        self.stiffness, self.length = stiffness, length

    def forward(self, graph):
        is_bond = graph.ids[graph.receivers] // 2 == graph.ids[graph.senders] // 2
        halves = is_bond * self.stiffness / 4 * (graph.vectors.norm(dim=1) - self.length) ** 2
        return graph.vectors.new_zeros(graph.owned).index_add(0, graph.receivers, halves)


class Repelling(torch.nn.Module):
    """A poor student of Toy: a pair potential with a cutoff of its own."""

    elements = (6, 8)

    def __init__(self, cutoff=2.9):
        super().__init__()
        self.cutoff = cutoff

    def forward(self, graph):
        halves = 3 * (1 - graph.vectors.norm(dim=1) / self.cutoff) ** 4
        return graph.vectors.new_zeros(graph.owned).index_add(0, graph.receivers, halves)


class Attracting(torch.nn.Module):
    """Pairs fall into each other, as they do in a hole of a learned potential."""

    cutoff = 3.0
    elements = (1,)

    def forward(self, graph):
        halves = -((self.cutoff - graph.vectors.norm(dim=1)) ** 2) * 10
        return graph.vectors.new_zeros(graph.owned).index_add(0, graph.receivers, halves)
