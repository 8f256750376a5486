"""Compare this checkout with another one, such as a release: its results, its time per step, and its start-up.

Each side runs in a process of its own, which starts in its checkout and so imports that checkout's gpcalc.
"""

import argparse
import os
import pickle
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.dynamics import alternate, ratio
from benchmarks.peer import CHECKOUT

# It uses only what every release's checkout has. It sends its first forces, and then times steps on request.
_SERVER = """
import pickle, sys
from benchmarks.dynamics import Run
from benchmarks.structures import water
from gpcalc import GPCalculator

model, side, workers, threads = pickle.load(sys.stdin.buffer)
with GPCalculator(model, workers=workers, threads=threads) as calc:
    pickle.dump(calc.get_forces(water(side)), sys.stdout.buffer)
    sys.stdout.flush()
    run = Run(water(side), calc)
    while steps := pickle.load(sys.stdin.buffer):
        pickle.dump(run.time(steps), sys.stdout.buffer)
        sys.stdout.flush()
"""

# Molecules along the side of the box, ranks, threads, and steps in a round. One molecule shows a step's fixed cost.
_CASES = [(6, 1, 1, 5), (6, 2, 1, 10), (6, 1, 2, 10), (1, 1, 1, 100), (1, 2, 1, 100)]


class Side:
    """One checkout's calculator, in another process."""

    def __init__(self, checkout: Path, model: str, side: int, workers: int, threads: int) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVER],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.first_forces = self._ask((model, side, workers, threads))

    def _ask(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def time(self, steps: int) -> float:
        return self._ask(steps)

    def close(self) -> None:
        self._process.communicate(pickle.dumps(0))


def compare_steps(other: Path, model: str, rounds: int) -> None:
    for side, workers, threads, steps in _CASES:
        ours = Side(CHECKOUT, model, side, workers, threads)
        theirs = Side(other, model, side, workers, threads)
        own_times, other_times = alternate(rounds, partial(ours.time, steps), partial(theirs.time, steps))
        ours.close()
        theirs.close()
        print(
            f"{Path(model).name}, {len(ours.first_forces)} atoms, workers={workers}, threads={threads}: "
            f"{1e3 * median(own_times):.2f} ms here, {1e3 * median(other_times):.2f} ms there: "
            f"{ratio(own_times, other_times)}; "
            f"forces differ by {np.abs(ours.first_forces - theirs.first_forces).max():.0e} eV/Å",
            flush=True,
        )


def time_first_forces(checkout: Path, model: str) -> float:
    started = time.perf_counter()
    side = Side(checkout, model, side=2, workers=2, threads=1)
    seconds = time.perf_counter() - started
    side.close()
    return seconds


def compare_start(other: Path, model: str, rounds: int) -> None:
    ours, theirs = alternate(
        rounds, partial(time_first_forces, CHECKOUT, model), partial(time_first_forces, other, model)
    )
    print(f"first forces: {median(ours):.2f} s here, {median(theirs):.2f} s there: {ratio(ours, theirs)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path, help="the other checkout, as `git worktree add FOLDER COMMIT` makes it")
    parser.add_argument("--model", default="sevennet-0", help="a name, or an absolute path")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    compare_steps(args.other.resolve(), args.model, args.rounds)
    compare_start(args.other.resolve(), args.model, min(args.rounds, 5))


if __name__ == "__main__":
    main()
