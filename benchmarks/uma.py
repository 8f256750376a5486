"""A seeded model of UMA-S's width against fairchem's calculator, on two cores. It needs gpcalc[uma]."""

import argparse
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.peer import PeerRun
from benchmarks.structures import water
from gpcalc import GPCalculator
from gpcalc.runtime.meter import peak_memory

SETTINGS = {
    "checkpointing": "activation checkpointing",
    "merged": "merged experts, no checkpointing",
    "compiled": "merged experts, no checkpointing, compiled",
}


def compare(path, atoms, workers, settings, rounds):
    with GPCalculator(path, head="omat", workers=workers, timeout=300) as calc:
        forces, ours = calc.get_forces(atoms), Run(atoms, calc, warm_up=1)
        for setting in settings:
            with PeerRun(sys.executable, path, atoms, warm_up=1, package=f"fairchem {setting}", cores=2) as peer:
                theirs, mine = alternate(rounds, partial(peer.time, 1), partial(ours.time, 1))
                held = int(Path(f"/proc/{peer.process.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
            own = peak_memory() + sum(rank.peak_memory for rank in calc.report().ranks)
            print(
                f"{len(atoms)} atoms, {SETTINGS[setting]}: {median(theirs):.1f} s, {held / 1e9:.1f} GB against "
                f"{median(mine):.1f} s, {own / 1e9:.1f} GB on {workers} ranks, {ratio(theirs, mine)}; forces differ "
                f"by {abs(forces - peer.first_forces).max():.0e} of {abs(forces).max():.1g} eV/Å",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a checkpoint with the task omat, in place of the seeded one")
    parser.add_argument("--side", type=int, default=5, help="molecules of water along the box")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = args.model or f"{folder}/uma.pt"
        if not args.model:  # in another process, since this one's peak counts
            code = f"from tests.models.uma.seeded import *; torch.save(checkpoint('benchmark'), {model!r})"
            subprocess.run([sys.executable, "-c", code], check=True)
        compare(model, water(args.side), args.workers, args.settings, args.rounds)
