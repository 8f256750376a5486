"""What a Hessian product and the heat flux cost, in steps of the same dtype, and the memory of a product.

python -m benchmarks.derivatives [MODEL ...]
"""

import argparse
import time
from collections.abc import Callable

import numpy as np

from benchmarks.dynamics import alternate, ratio
from benchmarks.structures import heat, water
from gpcalc import GPCalculator, InputError


def _timed(work: Callable[[], object]) -> Callable[[], float]:
    def timer() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return timer


def times(calc: GPCalculator, size: int, rounds: int) -> None:
    """Each call but that of a further product is at new positions, and has the plans that it needs."""
    atoms = heat(water(size), kelvin=300)
    rng = np.random.default_rng(0)

    def moved() -> object:
        atoms.rattle(1e-3, rng=rng)
        return atoms

    def product(structure: object) -> None:
        calc.get_hessian_product(structure, rng.normal(size=(len(atoms), 3)))

    kinds = {
        "step": lambda: calc.get_forces(moved()),
        "first product": lambda: product(moved()),
        "further product": lambda: product(atoms),
        "heat flux": lambda: calc.get_property("heat_flux", moved()),
    }
    try:
        kinds["heat flux"]()
    except InputError:
        del kinds["heat flux"]

    def warm_then_timed(work: Callable[[], object]) -> Callable[[], float]:
        return lambda: [_timed(work)() for _ in range(2)][-1]

    steps, *others = alternate(rounds, *map(warm_then_timed, kinds.values()))
    print(f"  step: {1e3 * np.median(steps):.0f} ms")
    for name, own in zip(list(kinds)[1:], others, strict=True):
        print(f"  {name}: {ratio(own, steps)}", flush=True)


def memory(options: dict, sizes: tuple[int, int]) -> None:
    """Compare the slopes of the ranks' peaks. Each pool makes a step first, as a user's does."""
    peaks = []
    for size in sizes:
        atoms = water(size)
        with GPCalculator(**options) as calc:
            calc.get_forces(atoms)
            after_a_step = sum(rank.peak_memory for rank in calc.report().ranks)
            calc.get_hessian_product(atoms, np.ones((len(atoms), 3)))
            peaks.append([after_a_step, sum(rank.peak_memory for rank in calc.report().ranks)])
    of_step, of_product = np.diff(peaks, axis=0)[0] / (3 * np.diff(np.power(sizes, 3)))
    print(f"  memory per atom: step {of_step / 1e3:.0f} kB, product {of_product / 1e3:.0f} kB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=["sevennet-0"])
    parser.add_argument("--head")
    parser.add_argument("--size", type=int, default=6, help="water has 3 size³ atoms")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--memory", type=int, nargs=2, metavar="SIZE", help="also measure the slope between two sizes")
    args = parser.parse_args()
    for model in args.models:
        for dtype in ("float32", "float64"):
            print(f"{model}, {dtype}")
            options = {"model": model, "head": args.head, "dtype": dtype, "workers": 2, "device": "cpu"}
            with GPCalculator(**options) as calc:
                times(calc, args.size, args.rounds)
            if args.memory:
                memory(options, args.memory)


if __name__ == "__main__":
    main()
