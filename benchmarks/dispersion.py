"""Measure the time and memory that dispersion="pbe" adds to a SevenNet-0 step: 24,000 atoms of water on two ranks."""

import argparse
from functools import partial
from statistics import median

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.memory import peak_of_ranks
from benchmarks.structures import water
from gpcalc import GPCalculator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    atoms = water(20)

    # Other ranks fill the cache of kernels first, since compiling would raise the peaks that are measured.
    with GPCalculator(workers=2, dispersion="pbe") as calc:
        calc.get_forces(water(2))

    with GPCalculator(workers=2, dispersion="pbe") as calc, GPCalculator(workers=2) as bare_calc:
        run = Run(atoms, calc)
        bare_run = Run(atoms, bare_calc)
        times, bare_times = alternate(args.rounds, partial(run.time, steps=1), partial(bare_run.time, steps=1))
        peak = peak_of_ranks(calc)
        bare_peak = peak_of_ranks(bare_calc)
        print(calc.report())
        print(f"{median(times):.2f} s against {median(bare_times):.2f} s, {ratio(times, bare_times)}")

    extra_per_atom = (peak - bare_peak) / len(atoms)
    print(
        f"the ranks' peaks: {peak / 1e6:.0f} MB against {bare_peak / 1e6:.0f} MB, "
        f"{extra_per_atom / 1e3:.2f} kB per atom more"
    )


if __name__ == "__main__":
    main()
