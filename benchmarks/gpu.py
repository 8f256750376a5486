"""Run the tests marked gpu, and then measure time and memory per atom on this host's GPUs, within eight minutes."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from benchmarks.dynamics import Run
from benchmarks.peer import CHECKOUT
from benchmarks.structures import silicon, water
from gpcalc import GPCalculator, InputError
from gpcalc.pool.gpus import visible_gpus

_SECONDS_FOR_TESTS = 280
_SECONDS_IN_ALL = 470

# Expressions for pytest's -k. One more group takes the tests that none of them selects.
_TEST_GROUPS = ["sevennet or tiles or tf32", "nequix", "mace", "two_ranks or hessian"]

# The function that builds each structure, its argument, and the steps that are timed.
_STRUCTURES = [(water, 10, 20), (water, 32, 10), (silicon, 63, 2)]


class Outcome(NamedTuple):
    passed: bool
    output: str


def run_test_group(expression: str) -> Outcome:
    """Run the GPU tests that an expression selects, in a process of their own."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "tests/backends/gpu/test_cuda.py", "-k", expression]
    try:
        done = subprocess.run(command, cwd=CHECKOUT, capture_output=True, text=True, timeout=_SECONDS_FOR_TESTS)
    except subprocess.TimeoutExpired:
        return Outcome(passed=False, output=f"{expression}: not done after {_SECONDS_FOR_TESTS} s")
    return Outcome(passed=done.returncode == 0, output=done.stdout)


def run_tests() -> bool:
    """Say whether all tests pass. The groups run side by side, since they mostly compile on the CPU."""
    groups = [*_TEST_GROUPS, f"not ({' or '.join(_TEST_GROUPS)})"]
    with ThreadPoolExecutor(len(groups)) as threads:
        outcomes = list(threads.map(run_test_group, groups))
    for outcome in outcomes:
        print(outcome.output, flush=True)
    return all(outcome.passed for outcome in outcomes)


def measure(model: str, device: str) -> None:
    """Print the time per atom and step for each structure, and then the calculator's report."""
    with GPCalculator(model, device=device) as calc:
        for build, repeats, steps in _STRUCTURES:
            atoms = build(repeats)
            try:
                seconds = Run(atoms, calc).time(steps)
            except InputError as error:  # the structure does not fit the GPU's memory
                print(f"{model}, {len(atoms):,} atoms: {error}")
                continue
            microseconds_per_atom = 1e6 * seconds / len(atoms)
            print(f"{model} on {device}, {len(atoms):,} atoms: {microseconds_per_atom:.2f} µs per atom", flush=True)
        print(calc.report(), flush=True)


def measure_until(deadline: float, model: str, device: str) -> bool:
    """Run `measure` in a process that is stopped at the deadline. Return False if it fails before then."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--measure", model, device]
    seconds_left = max(deadline - time.monotonic(), 0.1)
    try:
        return subprocess.run(command, cwd=CHECKOUT, timeout=seconds_left).returncode == 0
    except subprocess.TimeoutExpired:
        print(f"{model} on {device}: out of time")
        return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mace-model", help="a MACE medium, such as the name mace-mpa-0")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        model, device = args.measure
        measure(model, device)
        return

    deadline = time.monotonic() + _SECONDS_IN_ALL
    gpu_count, why_none = visible_gpus()
    if gpu_count == 0:
        sys.exit(f"there is no GPU to measure: {why_none}")

    successes = [run_tests(), measure_until(deadline, "sevennet-0", "cuda:0")]
    if args.mace_model:
        successes.append(measure_until(deadline, args.mace_model, "cuda:0"))
    if gpu_count > 1:
        successes.append(measure_until(deadline, "sevennet-0", "cuda"))  # on all the GPUs
    sys.exit(0 if all(successes) else 1)


if __name__ == "__main__":
    main()
