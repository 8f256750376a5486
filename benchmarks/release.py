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

model, side, options = pickle.load(sys.stdin.buffer)
with GPCalculator(model, **options) as calc:
    pickle.dump(calc.get_forces(water(side)), sys.stdout.buffer)
    sys.stdout.flush()
    run = Run(water(side), calc)
    while steps := pickle.load(sys.stdin.buffer):
        pickle.dump(run.time(steps), sys.stdout.buffer)
        sys.stdout.flush()
"""

# Molecules along the side of the box, the calculator's options, and the steps in a round. One molecule shows a step's
# fixed cost.
_CPU_CASES = [
    (6, {"workers": 1, "threads": 1}, 5),
    (6, {"workers": 2, "threads": 1}, 10),
    (6, {"workers": 1, "threads": 2}, 10),
    (1, {"workers": 1, "threads": 1}, 100),
    (1, {"workers": 2, "threads": 1}, 100),
]
_GPU_CASES = [(1, {"device": "cuda:0"}, 20), (10, {"device": "cuda:0"}, 20), (32, {"device": "cuda:0"}, 4)]


class Side:
    """One checkout's calculator, in another process."""

    def __init__(self, checkout: Path, model: str, side: int, options: dict) -> None:
        search_path = [str(checkout), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
        self._process = subprocess.Popen(
            [sys.executable, "-c", _SERVER],
            cwd=checkout,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.first_forces = self._ask((model, side, options))

    def _ask(self, request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def time(self, steps: int) -> float:
        return self._ask(steps)

    def close(self) -> None:
        self._process.communicate(pickle.dumps(0))


def compare_steps(other: Path, model: str, cases: list, rounds: int) -> None:
    for side, options, steps in cases:
        ours = Side(CHECKOUT, model, side, options)
        theirs = Side(other, model, side, options)
        own_times, other_times = alternate(rounds, partial(ours.time, steps), partial(theirs.time, steps))
        ours.close()
        theirs.close()
        print(
            f"{Path(model).name}, {len(ours.first_forces)} atoms, {options}: "
            f"{1e3 * median(own_times):.2f} ms here, {1e3 * median(other_times):.2f} ms there: "
            f"{ratio(own_times, other_times)}; "
            f"forces differ by {np.abs(ours.first_forces - theirs.first_forces).max():.0e} eV/Å",
            flush=True,
        )


def time_first_forces(checkout: Path, model: str) -> float:
    started = time.perf_counter()
    side = Side(checkout, model, side=2, options={"workers": 2, "device": "cpu"})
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
    parser.add_argument("--gpu", action="store_true", help="time steps on the first GPU, and not the start-up")
    args = parser.parse_args()
    compare_steps(args.other.resolve(), args.model, _GPU_CASES if args.gpu else _CPU_CASES, args.rounds)
    if not args.gpu:
        compare_start(args.other.resolve(), args.model, min(args.rounds, 5))


if __name__ == "__main__":
    main()
