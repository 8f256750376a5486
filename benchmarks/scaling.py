"""Compare SevenNet-0 with itself: ranks, threads, uneven systems, size, deposition, and the driver's own work."""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median
from typing import Any

from ase import Atom, Atoms

from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.structures import droplet, half_dense, water
from gpcalc import GPCalculator


def speed_up(name: str, atoms: Atoms, rounds: int, **parallel: int) -> None:
    """Time a calculator with the given `workers` and `threads` against one with a single rank and thread."""
    with GPCalculator(workers=1, threads=1) as serial_calc, GPCalculator(**parallel) as parallel_calc:
        serial_run = Run(atoms, serial_calc)
        parallel_run = Run(atoms, parallel_calc)
        slow, fast = alternate(rounds, partial(serial_run.time, steps=2), partial(parallel_run.time, steps=2))
        report = parallel_calc.report()
    print(
        f"{name}, {len(atoms):,} atoms, {parallel} against 1 × 1: {median(slow):.2f} s to {median(fast):.2f} s, "
        f"{ratio(slow, fast)}; imbalance {report.imbalance:.3f}, {report.rebuilds} rebuilds in {report.steps} steps"
    )


def ranks(rounds: int) -> None:
    """Time two ranks against one, and against this machine's ceiling: two separate runs at once, with no exchange."""
    atoms = water(15)
    with (
        GPCalculator(workers=1, threads=1) as first_calc,
        GPCalculator(workers=1, threads=1) as second_calc,
        GPCalculator(workers=2, threads=1) as two_rank_calc,
    ):
        first_run = Run(atoms, first_calc)
        second_run = Run(atoms, second_calc)
        two_rank_run = Run(atoms, two_rank_calc)

        def side_by_side() -> float:
            with ThreadPoolExecutor(2) as executor:
                first = executor.submit(first_run.time, steps=1)
                second = executor.submit(second_run.time, steps=1)
                return max(first.result(), second.result()) / 2  # two steps are done in the time of the slower

        slow, fast, ceiling = alternate(
            rounds, partial(first_run.time, steps=2), partial(two_rank_run.time, steps=2), side_by_side
        )
    print(
        f"water, {len(atoms):,} atoms, 2 ranks against 1: {median(slow):.2f} s to {median(fast):.2f} s, "
        f"{ratio(slow, fast)}; two separate runs at once reach {ratio(slow, ceiling)}"
    )


def uneven(rounds: int) -> None:
    """Time two ranks against one, on structures that equal volumes would divide badly."""
    speed_up("droplet", droplet(), rounds, workers=2, threads=1)
    speed_up("half-dense box", half_dense(), rounds, workers=2, threads=1)


def threads(rounds: int) -> None:
    """Time two threads against one, on one rank."""
    speed_up("water", water(15), rounds, workers=1, threads=2)


def size(rounds: int) -> None:
    """Compare the time per atom at about 100,000 atoms with that at 10,000."""

    def seconds_per_atom(run: Run, steps: int) -> float:
        return run.time(steps) / len(run.atoms)

    with GPCalculator(workers=2) as small_calc, GPCalculator(workers=2) as large_calc:
        small_run = Run(water(15), small_calc)
        large_run = Run(water(32, 32, 33), large_calc)
        large, small = alternate(
            rounds, partial(seconds_per_atom, large_run, steps=1), partial(seconds_per_atom, small_run, steps=6)
        )
    print(
        f"time per atom, {len(large_run.atoms):,} against {len(small_run.atoms):,} atoms: "
        f"{1e6 * median(large):.0f} µs against {1e6 * median(small):.0f} µs, {ratio(large, small)}"
    )


def deposition(rounds: int) -> None:
    """Time an evaluation after adding an atom of an element that was not present, against a usual one."""
    with GPCalculator(workers=2) as calc:
        atoms = Run(water(10), calc).atoms
        atoms.cell[2, 2] += 12  # Å of vacuum above the water, which ends at 31 Å
        new_elements = iter(range(11, 84))  # sodium to bismuth

        def time_evaluation() -> float:
            started = time.perf_counter()
            atoms.get_forces()
            atoms.get_stress()
            return time.perf_counter() - started

        def after_adding_an_atom() -> float:
            # Each element has its own place in the vacuum, on layers of 6 × 6 points.
            number = next(new_elements)
            layer, place_in_layer = divmod(number, 36)
            row, column = divmod(place_in_layer, 6)
            atoms.append(Atom(number, position=(5 * column, 5 * row, 34 + 3 * layer)))
            return time_evaluation()

        def after_a_small_move() -> float:
            atoms.rattle(0.002, seed=len(atoms))
            return time_evaluation()

        after_a_small_move()  # this one pays for the changed cell
        added, usual = alternate(rounds, after_adding_an_atom, after_a_small_move)
        print(f"a step after adding an atom of a new element to 3,000: {ratio(added, usual)}")


class _TimedCalculator(GPCalculator):
    """Adds up the CPU time that the driver spends inside the calculator."""

    seconds_inside = 0.0

    def get_property(self, *arguments: Any, **keywords: Any) -> Any:
        started = time.process_time()
        result = super().get_property(*arguments, **keywords)
        self.seconds_inside += time.process_time() - started
        return result


def driver_microseconds(steps: int = 10) -> float:
    """Print the driver's CPU time per atom and step at 100,000 atoms, and return that with ASE's integrator, in µs."""
    with _TimedCalculator(workers=2) as calc:
        run = Run(water(32, 32, 33), calc)
        calc.seconds_inside = 0.0
        started = time.process_time()
        rebuilds_before = calc.report().rebuilds
        run.time(steps)
        seconds_in_all = time.process_time() - started
        rebuilds = calc.report().rebuilds - rebuilds_before

    atom_steps = len(run.atoms) * steps
    inside = 1e6 * calc.seconds_inside / atom_steps
    in_all = 1e6 * seconds_in_all / atom_steps
    print(
        f"driver at {len(run.atoms):,} atoms: gpcalc {inside:.3f} µs per atom, {in_all:.3f} with ASE's integrator "
        f"({rebuilds} rebuilds in {steps} steps)"
    )
    return in_all


# Each is called with the number of rounds. For the driver, a round is one step.
MEASURES = {
    "ranks": ranks,
    "uneven": uneven,
    "threads": threads,
    "size": size,
    "deposition": deposition,
    "driver": driver_microseconds,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", metavar="|".join(MEASURES), help="all, if none is named")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    for name in args.measures or MEASURES:
        MEASURES[name](args.rounds)


if __name__ == "__main__":
    main()
