"""How much of a slow halo exchange is hidden behind interior atoms. Needs root, and iproute2.

Two ranks run in two network namespaces, joined only by a link whose rate is limited.
"""

import argparse
import dataclasses
import os
import subprocess
from functools import partial
from statistics import median
from unittest import mock

import torch

from benchmarks.dynamics import Run, alternate
from benchmarks.hosts import Hosts
from benchmarks.structures import water
from gpcalc import GPCalculator
from gpcalc.catalogue.source import resolve_model
from gpcalc.models.load import load_model

UNLIMITED = 3e10  # bits per second
EXCHANGE_SHARE = 0.3  # of a step without overlap


class Switchable(torch.nn.Module):
    """SevenNet-0. With overlap off no atom counts as interior, so every exchange is waited for at once."""

    info_keys = ("overlap",)

    def __init__(self):
        super().__init__()
        self.inner = load_model(resolve_model("sevennet-0"), torch.float32)
        self.cutoff = self.inner.cutoff
        self.elements = self.inner.elements

    def forward(self, graph):
        if not graph.info["overlap"]:
            graph.halo = type(graph.halo)(
                dataclasses.replace(graph.halo.plan, interior=0), graph.halo.link, graph.workspace
            )
        return self.inner(graph)


def start_on(hosts, calc):
    """Start the calculator's two ranks, one in each namespace."""
    places = iter(range(2))
    popen = subprocess.Popen

    def in_namespace(command, env, **options):
        return popen(hosts.command(next(places), *command), env=env | {"GLOO_SOCKET_IFNAME": "wire"}, **options)

    with mock.patch("subprocess.Popen", in_namespace), mock.patch.dict(os.environ, GPCALC_TRANSPORT="gloo"):
        calc.start()
    return calc


def time_at(hosts, run, bits_per_second, overlap):
    limit = f"tc qdisc replace dev wire root tbf rate {bits_per_second:.0f}bit burst 128kb limit 64mb"
    for host in range(2):
        subprocess.run(hosts.command(host, *limit.split()), check=True)
    run.atoms.info["overlap"] = overlap
    run.atoms.get_forces()
    return run.time(2)


def slow_rate(hosts, run):
    """Found by trial, since an exchange takes longer than its bytes need on the wire."""
    trial = 8 * run.atoms.calc.report().ranks[0].bytes_exchanged / run.time(2)
    times = alternate(3, *(partial(time_at, hosts, run, rate, False) for rate in (UNLIMITED, trial)))
    fast, slow = map(median, times)
    return trial * (slow - fast) / (fast * EXCHANGE_SHARE / (1 - EXCHANGE_SHARE))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    rounds = parser.parse_args().rounds
    atoms = water(15)
    atoms.info["overlap"] = True
    with Hosts(2) as hosts, start_on(hosts, GPCalculator(Switchable(), workers=2, threads=1)) as calc:
        run = Run(atoms, calc)
        rate = slow_rate(hosts, run)
        cases = [(UNLIMITED, False), (rate, False), (rate, True)]
        times = alternate(rounds, *(partial(time_at, hosts, run, *case) for case in cases))
    fast, exposed, overlapped = map(median, times)
    print(
        f"{len(atoms):,} atoms, {rate / 1e6:.0f} Mbit/s: {fast:.2f} s on a fast link; on the slow one {exposed:.2f} s "
        f"without overlap (exchange {1 - fast / exposed:.0%} of a step) and {overlapped:.2f} s with it: "
        f"{(exposed - overlapped) / (exposed - fast):.0%} hidden"
    )
