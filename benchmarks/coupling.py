"""Measure what LAMMPS adds to a step of SevenNet-0, and the two ways of computing i-PI's beads.

    python -m benchmarks.coupling [--size 10] [--steps 20] [--rounds 5] [--beads 16] [--bead-sizes 2 4 5 7]

LAMMPS moves water of 3 size³ atoms. The positions that the calculator gets are recorded, and a second calculator on the
same pool then computes them again with no LAMMPS, so both have the same steps and the same rebuilds. The bar is 1.10×.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms

from benchmarks.dynamics import alternate, ratio
from benchmarks.structures import water
from gpcalc import GPCalculator, attach_lammps, evaluate
from gpcalc.coupling.library import start_lammps

INPUT = """
units metal
read_data "{data}"
velocity all create 300 1
timestep 0.0005
fix move all nvt temp 300 300 0.1
thermo 1
run 3 post no
"""


class Recording(GPCalculator):
    """Keeps the atoms of each step. That is a pointer, so it costs nothing."""

    frames: list[Atoms]

    def get_forces(self, atoms: Atoms) -> np.ndarray:
        self.frames.append(atoms)
        return super().get_forces(atoms)


def measure_lammps(calc: Recording, size: int, steps: int, rounds: int) -> None:
    atoms = water(size)
    calc.frames = frames = []
    alone = calc.share()
    driver_seconds = {"lammps": [], "alone": []}

    def timed(name: str, work: Callable[[], None]) -> float:
        started, cpu_started = time.perf_counter(), time.process_time()
        work()
        driver_seconds[name].append((time.process_time() - cpu_started) / steps)
        return (time.perf_counter() - started) / steps

    def repeat_the_frames() -> None:
        for frame in frames:
            alone.calculate(frame)
        frames.clear()

    with start_lammps(["-log", "none", "-screen", "none"]) as lammps, tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "water.data")
        atoms.write(data, format="lammps-data", specorder=["O", "H"], masses=True)
        attach_lammps(lammps, calc, ["O", "H"])
        lammps.commands_string(INPUT.format(data=data))
        repeat_the_frames()
        run = partial(lammps.command, f"run {steps} pre no post no")
        in_lammps, without = alternate(
            rounds, partial(timed, "lammps", run), partial(timed, "alone", repeat_the_frames)
        )

    added = statistics.median(driver_seconds["lammps"]) - statistics.median(driver_seconds["alone"])
    print(
        f"{len(atoms):,} atoms of water: the calculator alone takes {1000 * statistics.median(without):.1f} ms a step"
    )
    print(f"  with LAMMPS: {ratio(in_lammps, without)}")
    print(f"  LAMMPS and its callback add {1000 * added:.2f} ms of CPU time to a step")


def measure_beads(calc: GPCalculator, size: int, count: int, steps: int, rounds: int) -> None:
    """The beads are 0.1 Å from their centre and barely move, which favours the calculators that keep their lists."""
    rng = np.random.default_rng(0)
    beads = [water(size) for _ in range(count)]
    calculators = [calc.share() for _ in beads]
    for bead in beads:
        bead.rattle(0.06, rng=rng)

    def as_a_batch() -> None:
        list(evaluate(calc, beads))

    def one_by_one() -> None:
        for bead, own in zip(beads, calculators, strict=True):
            own.calculate(bead)

    def timed(compute: Callable[[], None]) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            for bead in beads:
                bead.positions += rng.normal(scale=1e-3, size=(len(bead), 3))
            compute()
        return time.perf_counter() - started

    as_a_batch()
    one_by_one()
    shared, batched = alternate(rounds, partial(timed, one_by_one), partial(timed, as_a_batch))
    print(f"{count} beads of {len(beads[0]):,} atoms, one by one over a batch: {ratio(shared, batched)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--size", type=int, default=10, help="molecules along each side")
    parser.add_argument("--steps", type=int, default=20, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--beads", type=int, default=16)
    parser.add_argument("--bead-sizes", type=int, nargs="*", default=[2, 4, 5, 7], help="molecules along each side")
    args = parser.parse_args()
    with Recording("sevennet-0", device="cpu") as calc:
        measure_lammps(calc, args.size, args.steps, args.rounds)
    with GPCalculator("sevennet-0", device="cpu") as calc:
        for size in args.bead_sizes:
            measure_beads(calc, size, args.beads, max(args.steps // 10, 1), args.rounds)


if __name__ == "__main__":
    main()
