"""MACE and Nequix against their makers' calculators and Symmetrix-XL; first use; the size of MACE's radial tables.

Make the MACE model with `python tests/references/make_mace.py FOLDER benchmark`. Symmetrix-XL compiles it once,
which takes minutes.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from statistics import median
from unittest import mock

import numpy as np
import torch

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.peer import PeerRun
from benchmarks.structures import water
from gpcalc import GPCalculator
from gpcalc.backends.radial_tables import RadialTables
from gpcalc.catalogue.source import resolve_model
from gpcalc.kernels.cpu.compiler import vector_lanes
from gpcalc.kernels.signature import dtype_name
from gpcalc.models.load import load_model


def compare(python, package, model, atoms, cores, rounds, own_steps, peer_steps=1):
    with (
        GPCalculator(model, workers=cores, threads=1) as calc,
        PeerRun(python, model, atoms, 2, package, cores) as theirs,
    ):
        difference = abs(calc.get_forces(atoms) - theirs.first_forces).max()
        slow, fast = alternate(rounds, partial(theirs.time, peer_steps), partial(Run(atoms, calc).time, own_steps))
    theirs, ours = (1e6 * median(times) / len(atoms) for times in (slow, fast))
    print(
        f"{package}, {len(atoms):,} atoms, {cores} cores: {theirs:,.0f} µs per atom, gpcalc {ours:,.0f}: "
        f"{ratio(slow, fast)}; forces differ by {difference:.0e} eV/Å"
    )


def first_use(model):
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, GPCALC_CACHE=empty, PATH=empty):
        started = time.perf_counter()
        with GPCalculator(model) as calc:
            calc.get_forces(water(4))
        print(f"{model}: first forces after {time.perf_counter() - started:.1f} s, with an empty cache and no compiler")


def table_sizes(model):
    """The 20 elements are those, of 200 random choices, whose pairs have the most distinct radii."""
    for dtype in (torch.float32, torch.float64):
        network = load_model(resolve_model(model), dtype)
        lanes = vector_lanes(dtype_name(dtype))
        rng = np.random.default_rng(0)
        radii = np.array(network.blocks[0].radial.transform.radii)
        choices = [rng.choice(network.elements, 20, replace=False).tolist() for _ in range(200)]
        twenty = max(choices, key=lambda numbers: len(np.unique((radii[numbers] + radii[numbers, None]).round(6))))
        for elements in (twenty, network.elements):
            started = time.perf_counter()
            blocks = [*network.blocks, network.densities]
            tables = [RadialTables(b.convolution, b.radial, b.table_limits, lanes).table(elements) for b in blocks]
            print(
                f"{len(elements)} elements, {dtype}: {sum(table.nbytes for table in tables) / 1e6:.0f} MB of tables, "
                f"of order {[table.order for table in tables]}, in {time.perf_counter() - started:.0f} s"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace-model", help="benchmark.model")
    parser.add_argument("--nequix-model", help="nequix-mp-1.nqx")
    for name in ("mace", "symmetrix", "nequix"):
        parser.add_argument(f"--{name}", help=f"the python of an environment with {name}")
    parser.add_argument("--tables", action="store_true")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    for model in filter(None, (args.mace_model, args.nequix_model)):
        first_use(model)
    for cores in (1, 2) if args.symmetrix else ():
        compare(args.symmetrix, "symmetrix", args.mace_model, water(10), cores, args.rounds, own_steps=3, peer_steps=3)
    if args.mace:
        compare(args.mace, "mace", args.mace_model, water(5), 2, args.rounds, own_steps=20)
    if args.nequix:
        compare(args.nequix, "nequix", args.nequix_model, water(4), 2, args.rounds, own_steps=20)
    if args.tables:
        table_sizes(args.mace_model)
