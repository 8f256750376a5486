"""The tests marked gpu, and then time and memory per atom on this host's GPUs, within eight minutes."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.dynamics import Run
from benchmarks.peer import CHECKOUT
from benchmarks.structures import silicon, water
from gpcalc import GPCalculator, InputError
from gpcalc.pool.gpus import visible_gpus

_TESTS, _IN_ALL = 280, 470  # seconds


def run_tests():
    """In groups side by side, since most of their time goes to compiling on the CPU."""

    def group(words):
        command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/backends/gpu/test_cuda.py", "-k", words]
        try:
            done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=_TESTS)
        except subprocess.TimeoutExpired:
            return False, f"{words}: not done after {_TESTS} s"
        return done.returncode == 0, done.stdout

    names = ["sevennet or tiles or tf32", "nequix", "mace", "two_ranks or hessian"]
    groups = [*names, f"not ({' or '.join(names)})"]
    with ThreadPoolExecutor(len(groups)) as threads:
        passed, texts = zip(*threads.map(group, groups), strict=True)
    print(*texts, sep="\n", flush=True)
    return all(passed)


def measure(model, device, sizes):
    with GPCalculator(model, device=device) as calc:
        for build, repeats, steps in sizes:
            atoms = build(repeats)
            try:
                seconds = Run(atoms, calc).time(steps)
            except InputError as error:
                print(f"{model}, {len(atoms):,} atoms: {error}")
                continue
            print(
                f"{model} on {device}, {len(atoms):,} atoms: {1e6 * seconds / len(atoms):.2f} µs per atom",
                flush=True,
            )
        print(calc.report(), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace-model", help="a MACE medium, such as the name mace-mpa-0")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args, started, (count, absence) = parser.parse_args(), time.monotonic(), visible_gpus()
    if args.measure:
        measure(*args.measure, [(water, 10, 20), (water, 32, 10), (silicon, 63, 2)])
        sys.exit()
    if not count:
        sys.exit(f"there is no GPU to measure: {absence}")
    passed = run_tests()
    cases = [("sevennet-0", "cuda:0"), (args.mace_model, "cuda:0"), ("sevennet-0" if count > 1 else None, "cuda")]
    for case in (case for case in cases if case[0]):
        command, left = (
            [sys.executable, "-m", "benchmarks.gpu", "--measure", *case],
            _IN_ALL - time.monotonic() + started,
        )
        try:
            passed &= subprocess.run(command, cwd=CHECKOUT, timeout=max(left, 0.1)).returncode == 0
        except subprocess.TimeoutExpired:
            print(f"{case}: out of time")
    sys.exit(not passed)
