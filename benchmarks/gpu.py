"""Run the tests marked gpu, and then time every model family and every job on this host's GPUs, in eight minutes."""

import argparse
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks import gpu_jobs
from benchmarks.dynamics import Run
from benchmarks.peer import CHECKOUT
from benchmarks.structures import silicon, water
from gpcalc import GPCalculator, InputError, ModelError
from gpcalc.pool.gpus import visible_gpus

_SECONDS_FOR_TESTS = 220
_SECONDS_IN_ALL = 470

# Expressions for pytest's -k. One more group takes the tests that none of them selects.
_TEST_GROUPS = [
    "mace_against",
    "uma_against and float32",
    "uma_against",
    "nequi",
    "graph or heat_flux",
    "two_ranks",
    "nccl or halo",
    "job_batches or job_fine_tuning",
    "job",
]


class Family(NamedTuple):
    model: str
    head: str | None
    sizes: list[tuple[int, int]]  # the argument of `water`, and the steps that are timed


_FAMILIES = {
    "sevennet": Family("sevennet-0", None, [(4, 300), (10, 100), (32, 30)]),
    "mace": Family("mace-mpa-0", None, [(4, 300), (10, 100), (32, 30)]),
    "mh": Family("mace-mh-1", "omat_pbe", [(4, 50), (20, 10)]),
    "nequip": Family("nequip-oam-l", None, [(4, 50), (20, 10)]),
    "nequix": Family("nequix-mp-1", None, [(4, 50), (20, 10)]),
    "uma": Family("uma-s-1p1", "omat", [(4, 20), (10, 6)]),
}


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
    expressions = []
    exclusions: list[str] = []  # of the earlier groups, so that no test is in two
    for group in _TEST_GROUPS:
        expressions.append(" and ".join([f"({group})", *exclusions]))
        exclusions.append(f"not ({group})")
    expressions.append(" and ".join(exclusions))
    with ThreadPoolExecutor(len(expressions)) as threads:
        outcomes = list(threads.map(run_test_group, expressions))
    for outcome in outcomes:
        print(outcome.output, flush=True)
    return all(outcome.passed for outcome in outcomes)


def started(family: Family, device: str) -> GPCalculator | None:
    """A calculator whose kernels are compiled, or None if the model is not to be had."""
    try:
        calc = GPCalculator(family.model, head=family.head, device=device)
        calc.start()
    except (InputError, ModelError) as error:
        print(f"{family.model} is not measured: {error}", flush=True)
        return None
    calc.get_forces(water(3))
    return calc


def time_steps(name: str, calc: GPCalculator, atoms, steps: int) -> None:
    try:
        seconds = Run(atoms, calc).time(steps)
    except InputError as error:  # the structure does not fit the GPU's memory
        print(f"{name}, {len(atoms):,} atoms: {error}", flush=True)
        return
    gpu_jobs.show(f"{name}, ASE's steps", seconds, len(atoms))


def measure(families: dict[str, Family], device: str, toy: bool) -> None:
    """All models compile at once, and are then timed in turn."""
    with ExitStack() as stack, ThreadPoolExecutor(len(families)) as threads:
        calcs = dict(zip(families, threads.map(lambda family: started(family, device), families.values()), strict=True))
        for calc in filter(None, calcs.values()):
            stack.enter_context(calc)
        for name, calc in calcs.items():
            for size, steps in families[name].sizes if calc else ():
                time_steps(name, calc, water(2 if toy else size), 1 if toy else steps)
            if calc and name != "sevennet":
                calc.close()
        gpu_jobs.measure(calcs["sevennet"], toy)
        time_steps("sevennet on silicon", calcs["sevennet"], silicon(1 if toy else 63), steps=2)
    if device != "cpu" and visible_gpus()[0] > 1:
        with GPCalculator(families["sevennet"].model, device="cuda") as calc:
            time_steps(f"sevennet on {visible_gpus()[0]} GPUs", calc, water(48), steps=10)


def measure_until(deadline: float) -> bool:
    """Run `measure` in a process that is stopped at the deadline. Say whether it has finished."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--no-tests", *sys.argv[1:]]
    try:
        return subprocess.run(command, cwd=CHECKOUT, timeout=deadline - time.monotonic()).returncode == 0
    except subprocess.TimeoutExpired:
        print("The time is up. With --no-tests there is no limit.")
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, family in _FAMILIES.items():
        parser.add_argument(f"--{name}-model", default=family.model, help="a name or a file; empty to leave it out")
        parser.add_argument(f"--{name}-head", default=family.head)
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--toy", action="store_true", help="tiny structures on the CPU, and no tests")
    args = parser.parse_args()
    deadline = time.monotonic() + _SECONDS_IN_ALL
    if not args.toy and visible_gpus()[0] == 0:
        sys.exit(f"there is no GPU to measure: {visible_gpus()[1]}")

    if args.no_tests or args.toy:
        families = {
            name: family._replace(model=getattr(args, f"{name}_model"), head=getattr(args, f"{name}_head"))
            for name, family in _FAMILIES.items()
            if getattr(args, f"{name}_model")
        }
        measure(families, "cpu" if args.toy else "cuda:0", args.toy)
    else:
        successes = [run_tests(), measure_until(deadline)]
        sys.exit(0 if all(successes) else 1)


if __name__ == "__main__":
    main()
