"""Compare gpcalc with fairchem's calculator on two cores, for a seeded model of UMA-S's width. It needs gpcalc[uma]."""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import partial
from statistics import median

from ase import Atoms

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.memory import peak_of_ranks
from benchmarks.peer import PeerRun
from benchmarks.structures import water
from gpcalc import GPCalculator
from gpcalc.runtime.meter import peak_memory

# The ways to run fairchem that peer.py knows, and what they mean.
SETTINGS = {
    "checkpointing": "activation checkpointing",
    "merged": "merged experts, no checkpointing",
    "compiled": "merged experts, no checkpointing, compiled",
}

SAVE_SEEDED_MODEL = """
import sys
import torch
from tests.references.uma_checkpoints import checkpoint
torch.save(checkpoint("benchmark"), sys.argv[1])
"""


def compare(path: str, atoms: Atoms, workers: int, settings: Sequence[str], rounds: int) -> None:
    """For each of fairchem's settings, print both sides' time and memory, and how far their forces differ."""
    with GPCalculator(path, head="omat", workers=workers, timeout=300) as calc:
        forces = calc.get_forces(atoms)
        own_run = Run(atoms, calc, warm_up=1)
        for setting in settings:
            with PeerRun(sys.executable, path, atoms, warm_up=1, package=f"fairchem {setting}", cores=2) as peer_run:
                theirs, ours = alternate(rounds, partial(peer_run.time, steps=1), partial(own_run.time, steps=1))
                their_peak = peer_run.peak_memory()
            our_peak = peak_memory() + peak_of_ranks(calc)
            difference = abs(forces - peer_run.first_forces).max()
            print(
                f"{len(atoms)} atoms, {SETTINGS[setting]}: {median(theirs):.1f} s, {their_peak / 1e9:.1f} GB against "
                f"{median(ours):.1f} s, {our_peak / 1e9:.1f} GB on {workers} ranks, {ratio(theirs, ours)}; "
                f"forces differ by {difference:.0e} of {abs(forces).max():.1g} eV/Å",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint with the task omat, in place of the seeded one")
    parser.add_argument("--side", type=int, default=5, help="molecules of water along the box")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = args.model
        if not path:
            # Another process makes the model, since this one's peak is part of the measurement.
            path = f"{folder}/uma.pt"
            subprocess.run([sys.executable, "-c", SAVE_SEEDED_MODEL, path], check=True)
        compare(path, water(args.side), workers=args.workers, settings=args.settings, rounds=args.rounds)


if __name__ == "__main__":
    main()
