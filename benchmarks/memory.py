"""Measure the peak resident memory of the driver and two ranks together."""

import argparse
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple, TypeVar

from ase import Atoms

from benchmarks.dynamics import Run
from benchmarks.structures import silicon, water
from gpcalc import GPCalculator
from gpcalc.runtime.meter import peak_memory

Result = TypeVar("Result")


class Measurement(NamedTuple):
    atoms: int
    seconds: float  # per step
    peak: int  # bytes, of all processes together
    report: str = ""  # gpcalc's


def peak_of_ranks(calc: GPCalculator) -> int:
    """Add up the peaks of a calculator's ranks, in bytes."""
    return sum(rank.peak_memory for rank in calc.report().ranks)


def in_fresh_process(function: Callable[..., Result], *arguments: Any, **keywords: Any) -> Result:
    """Call a function in a new interpreter. A process's peak never falls, so each measurement needs its own."""
    with ProcessPoolExecutor(max_workers=1, mp_context=multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments, **keywords).result()


def _measure_here(build: Callable[[int], Atoms], repeats: int, steps: int, model: str, head: str | None) -> Measurement:
    with GPCalculator(model, head=head, workers=2) as calc:
        run = Run(build(repeats), calc, warm_up=0)
        run.atoms.get_forces()
        seconds = run.time(steps)
        ranks_peak = peak_of_ranks(calc)
        report = str(calc.report())
    return Measurement(atoms=len(run.atoms), seconds=seconds, peak=peak_memory() + ranks_peak, report=report)


def measure(
    build: Callable[[int], Atoms], repeats: int, steps: int, model: str = "sevennet-0", head: str | None = None
) -> Measurement:
    """Take some steps of the structure `build(repeats)`, with a driver of its own."""
    return in_fresh_process(_measure_here, build, repeats, steps, model, head)


def million_atoms(model: str) -> None:
    result = measure(silicon, repeats=50, steps=3, model=model)
    print(result.report)
    print(f"{result.atoms:,} atoms: {result.peak / 2**30:.2f} GiB, {result.seconds:.1f} s per step")


def slope(model: str) -> None:
    """Print the memory that each further atom takes, from two sizes of a box of water."""
    # The cache of kernels is filled first. Compiling would raise the first peak, and so lower the slope.
    measure(water, repeats=9, steps=1, model=model)
    small = measure(water, repeats=10, steps=12, model=model)
    large = measure(water, repeats=20, steps=12, model=model)
    bytes_per_atom = (large.peak - small.peak) / (large.atoms - small.atoms)
    print(large.report)
    print(f"{small.atoms:,} atoms: {small.peak / 1e6:.0f} MB, {large.atoms:,} atoms: {large.peak / 1e6:.0f} MB")
    print(f"slope: {bytes_per_atom / 1e3:.1f} kB per atom")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--million", action="store_true", help="three steps of 1,000,000 atoms of silicon")
    parser.add_argument("--model", default="sevennet-0")
    args = parser.parse_args()
    if args.million:
        million_atoms(args.model)
    else:
        slope(args.model)


if __name__ == "__main__":
    main()
