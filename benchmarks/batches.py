"""Many small cells at once, committees, and images that share a pool.

The peers are started as `python -m benchmarks.relax_peer` in their own environments.
"""

import argparse
import os
import pickle
import subprocess
import time
from functools import partial
from statistics import median

import numpy as np

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.peer import BEST_MALLOC, CHECKOUT
from benchmarks.structures import silicon, small_crystals, water
from gpcalc import GPCalculator, evaluate, relax

# The threads of NumPy's BLAS would spin beside torch's, and make the loop over ASE's optimiser nearly twice as slow.
PEERS_THREADS = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
FMAX = 0.02  # eV/Å
MOST_STEPS = 500
SAME_ENERGY = 1e-3  # eV per atom
SAME_VOLUME = 0.01  # as a share


def seconds_of(job, *arguments, **keywords):
    started = time.perf_counter()
    for _ in job(*arguments, **keywords):
        pass
    return time.perf_counter() - started


def relaxed(calc, cells):
    return relax(calc, cells, fmax=FMAX, cell=True, steps=MOST_STEPS)


def time_per_edge(args):
    """The large crystal is timed in whole steps of dynamics, which seldom search for neighbours."""
    from ase.neighborlist import neighbor_list

    cells = small_crystals(args.cells)
    crystal = silicon(args.repeats)
    with GPCalculator(args.model, workers=2, threads=1) as calc:
        edges = sum(len(neighbor_list("i", atoms, calc._engine.ready.cutoff)) for atoms in cells)
        run = Run(crystal, calc)
        crystals_edges = sum(rank.edges for rank in calc.report().ranks)
        seconds_of(evaluate, calc, cells)
        small, large = alternate(
            args.rounds, lambda: seconds_of(evaluate, calc, cells) / edges, lambda: run.time(3) / crystals_edges
        )
        looped = seconds_of(map, calc.share().get_forces, cells) / edges
    print(
        f"evaluate, {len(cells):,} cells: {1e6 * median(small):.2f} µs per edge, and {1e6 * median(large):.2f} in "
        f"{len(crystal):,} atoms of silicon: {ratio(small, large)}. A loop over the calculator: {1e6 * looped:.2f}"
    )


def kernel_seconds(calc):
    """Of all ranks together. It grows when cores slow each other down."""
    return sum(rank.seconds["kernels"] + rank.seconds["dense"] for rank in calc.report().ranks)


def two_ranks(args):
    with (
        GPCalculator(args.model, workers=1, threads=1) as one,
        GPCalculator(args.model, workers=2, threads=1) as two,
    ):
        jobs = ("evaluate", evaluate, args.cells), ("relax", relaxed, args.relaxed), ("relax", relaxed, args.cells)
        for name, job, count in jobs:
            timers = [partial(seconds_of, job, calc, small_crystals(count)) for calc in (one, two)]
            alternate(1, *timers)
            before = np.array([kernel_seconds(one), kernel_seconds(two)])
            found = ratio(*alternate(args.rounds, *timers))
            alone, together = [kernel_seconds(one), kernel_seconds(two)] - before
            print(
                f"{name}, {count:,} cells, two ranks against one: {found}; the kernels alone {2 * alone / together:.2f}"
            )


def against_peer(args, python, package):
    """A peer takes minutes, so it runs once, between two sets of gpcalc's rounds."""
    cells = small_crystals(args.relaxed)
    with GPCalculator(args.model, workers=2, threads=1) as calc:
        ours = list(relaxed(calc, cells))
        times = [seconds_of(relaxed, calc, cells) for _ in range(args.rounds)]
        arrays = [(atoms.numbers.tolist(), atoms.positions.tolist(), atoms.cell.array.tolist()) for atoms in cells]
        answer = subprocess.run(
            [python, "-W", "ignore", "-m", "benchmarks.relax_peer"],
            input=pickle.dumps((package, arrays, FMAX, MOST_STEPS)),
            stdout=subprocess.PIPE,
            cwd=CHECKOUT,
            env=os.environ | BEST_MALLOC | PEERS_THREADS,
            timeout=3000,
            check=True,
        )
        times += [seconds_of(relaxed, calc, cells) for _ in range(args.rounds)]
    seconds, evaluations, energies, volumes = pickle.loads(answer.stdout)
    is_same = [
        abs(atoms.get_potential_energy() - energy) < SAME_ENERGY * len(atoms)
        and abs(atoms.get_volume() / volume - 1) < SAME_VOLUME
        for atoms, energy, volume in zip(ours, energies, volumes, strict=True)
    ]
    own_evaluations = sum(atoms.info["steps"] + 1 for atoms in ours)
    print(
        f"relax, {len(cells)} cells, {package}: {seconds:.1f} s and {evaluations:,} evaluations, gpcalc "
        f"{median(times):.2f} s and {own_evaluations:,}: {seconds / median(times):.0f}×; "
        f"{np.mean(is_same):.1%} have the same minimum"
    )


def committee(args):
    """Three calculators take turns on the same moving atoms, against one that has all three models."""
    members = args.members or [args.model] * 3
    calcs = [GPCalculator(model, workers=2, threads=1) for model in (members, *members)]
    for atoms, steps in (water(4), 30), (water(args.repeats), 3):

        def timer(own_calcs, atoms=atoms, steps=steps):
            started = time.perf_counter()
            moving = atoms.copy()
            for step in range(steps):
                moving.rattle(0.01, seed=step)
                for calc in own_calcs:
                    calc.get_forces(moving)
            return time.perf_counter() - started

        timers = partial(timer, calcs[1:]), partial(timer, calcs[:1])
        alternate(1, *timers)
        print(f"members over committee, {len(atoms):,} atoms: {ratio(*alternate(args.rounds, *timers))}")
    for calc in calcs:
        calc.close()


def band(args):
    """Seven images that are too far apart for one list, each on its own `share()` or all on one calculator."""
    images = [silicon(2) for _ in range(7)]
    for index, image in enumerate(images):
        image.positions[0, 0] += 0.35 * (index - 3)
    with GPCalculator(args.model, workers=2, threads=1) as calc:

        def timer(calcs):
            started = time.perf_counter()
            for step in range(10):
                for image, own_calc in zip(images, calcs, strict=True):
                    image.rattle(1e-4, seed=step)
                    own_calc.get_forces(image)
            return time.perf_counter() - started

        timers = partial(timer, [calc] * 7), partial(timer, [calc.share() for _ in images])
        alternate(1, *timers)
        print(f"7 images of 64 atoms, one list over their own: {ratio(*alternate(args.rounds, *timers))}")


PARTS = {"edges": time_per_edge, "ranks": two_ranks, "committee": committee, "band": band}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sevennet-0", help="the peers always run SevenNet-0")
    parser.add_argument("--members", nargs=3, help="of the committee (default: the model three times)")
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=list(PARTS))
    parser.add_argument("--peer", help="the python of an environment with sevenn==0.13.0")
    parser.add_argument("--torch-sim", help="the python of one that also has torch-sim-atomistic==0.8.0")
    parser.add_argument("--cells", type=int, default=1000, help="to evaluate")
    parser.add_argument("--relaxed", type=int, default=200, help="cells to relax")
    parser.add_argument("--repeats", type=int, default=10, help="of the large structures' cells")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for name in args.parts:
        PARTS[name](args)
    if args.peer:
        against_peer(args, args.peer, "sevenn")
    if args.torch_sim:
        against_peer(args, args.torch_sim, "torch-sim")


if __name__ == "__main__":
    main()
