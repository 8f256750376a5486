"""Compare gpcalc with fairchem's calculator on two cores, for a seeded model of UMA-S's widths, depth and cutoff."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from statistics import median
from unittest import mock

from ase import Atoms

from benchmarks import peer
from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.memory import measure
from benchmarks.structures import water
from gpcalc import GPCalculator

# The ways to run fairchem that peer.py knows, and what they mean.
SETTINGS = {
    "checkpointing": "activation checkpointing",
    "merged": "merged experts, no checkpointing",
    "compiled": "merged experts, no checkpointing, compiled",
}
PARTS = ("steps", "start", "memory")

SAVE_SEEDED_MODEL = """
import sys
import torch
from tests.references.uma_checkpoints import checkpoint
torch.save(checkpoint("benchmark"), sys.argv[1])
"""
FIRST_FORCES = """
import sys
from benchmarks.structures import water
{make_calc}
calc.get_forces(water(int(sys.argv[2])))
"""
MAKE_PEER_CALC = """
from tests.references.uma_checkpoints import makers_calculator
calc = makers_calculator(sys.argv[1], "omat", "float32", merge_mole=True, activation_checkpointing=False)
"""
MAKE_OWN_CALC = """
from gpcalc import GPCalculator
calc = GPCalculator(sys.argv[1], head="omat", workers=2)
"""


def compare_steps(python: str, path: str, atoms: Atoms, workers: int, settings: Sequence[str], rounds: int) -> None:
    """For each of fairchem's settings, print both sides' time, its memory, and how far the forces differ."""
    with GPCalculator(path, head="omat", workers=workers) as calc:
        forces = calc.get_forces(atoms)
        own_run = Run(atoms, calc, warm_up=1)
        for setting in settings:
            with peer.PeerRun(python, path, atoms, warm_up=2, package=f"fairchem {setting}", cores=2) as peer_run:
                theirs, ours = alternate(rounds, partial(peer_run.time, steps=1), partial(own_run.time, steps=2))
                their_peak = peer_run.peak_memory()
            difference = abs(forces - peer_run.first_forces).max()
            print(
                f"{len(atoms)} atoms, {SETTINGS[setting]}: {median(theirs):.1f} s, {their_peak / 1e9:.1f} GB against "
                f"{median(ours):.2f} s on {workers} ranks, {ratio(theirs, ours)}; "
                f"forces differ by {difference:.0e} of {abs(forces).max():.1g} eV/Å",
                flush=True,
            )


def compare_start(python: str, path: str, side: int, rounds: int) -> None:
    """Time whole scripts, from the interpreter's start to its end. An untimed round fills the caches."""

    def time_script(python: str, make_calc: str, environment: dict[str, str]) -> float:
        command = [python, "-c", FIRST_FORCES.format(make_calc=make_calc), path, str(side)]
        started = time.perf_counter()
        subprocess.run(command, cwd=peer.CHECKOUT, env=os.environ | environment, check=True, capture_output=True)
        return time.perf_counter() - started

    time_peer = partial(time_script, python, MAKE_PEER_CALC, peer.BEST_MALLOC | {"OMP_NUM_THREADS": "2"})
    time_own = partial(time_script, sys.executable, MAKE_OWN_CALC, {})
    alternate(1, time_peer, time_own)
    theirs, ours = alternate(rounds, time_peer, time_own)
    print(
        f"python to the first forces on {len(water(side))} atoms: {median(theirs):.1f} s against {median(ours):.1f} s, "
        f"{ratio(theirs, ours)}",
        flush=True,
    )


def measure_memory(path: str, side: int) -> None:
    """Print the peak of the driver and two ranks, and what each further atom takes when memory is short."""
    of_water = partial(measure, water, steps=2, model=path, head="omat")
    for name, saving in (("by default", "0"), ("saving memory", "1")):
        with mock.patch.dict(os.environ, GPCALC_SAVE_MEMORY=saving):
            of_water(repeats=side)  # it fills the cache of kernels, since compiling would raise the peak
            small = of_water(repeats=side)
            print(f"{name}, {small.atoms} atoms: {small.peak / 1e6:.0f} MB, {small.seconds:.1f} s per step", flush=True)
    with mock.patch.dict(os.environ, GPCALC_SAVE_MEMORY="1"):
        small, large = (of_water(repeats=repeats, steps=1) for repeats in (2 * side, 3 * side))
    bytes_per_atom = (large.peak - small.peak) / (large.atoms - small.atoms)
    print(f"{small.atoms:,} atoms: {small.peak / 1e6:.0f} MB, {large.atoms:,} atoms: {large.peak / 1e6:.0f} MB")
    print(f"slope: {bytes_per_atom / 1e3:.0f} kB per atom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", required=True, help="the python of an environment with fairchem-core==2.24.0")
    parser.add_argument("--model", help="a checkpoint with the task omat, in place of the seeded one")
    parser.add_argument("--side", type=int, default=5, help="molecules of water along the box")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.abspath(args.model or f"{folder}/uma.pt")
        if not args.model:
            subprocess.run([args.peer, "-c", SAVE_SEEDED_MODEL, path], cwd=peer.CHECKOUT, check=True)
        if "steps" in args.parts:
            compare_steps(args.peer, path, water(args.side), args.workers, args.settings, args.rounds)
        if "start" in args.parts:
            compare_start(args.peer, path, args.side, rounds=min(args.rounds, 3))
        if "memory" in args.parts:
            measure_memory(path, args.side)


if __name__ == "__main__":
    main()
