"""Distil a student of SevenNet-0 with the defaults, unless its file exists, and measure it against its teacher."""

import argparse
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import covalent_radii
from ase.geometry import find_mic
from ase.io import read
from ase.neighborlist import neighbor_list

from benchmarks.dynamics import alternate, ratio
from benchmarks.peaks import BLOCKS, REACH, Reweighting, peak_of
from benchmarks.structures import argyrodite, heat, water
from gpcalc import Dynamics, GPCalculator, distil
from gpcalc.catalogue.source import resolve_model
from gpcalc.motion.recipe import PICOSECOND

_PARTS = ("speed", "drift", "structure", "hot")
_REWEIGHTED_FRAMES = 2000
_BROKEN = 1.6  # times the sum of the covalent radii


class System(NamedTuple):
    atoms: Atoms
    kelvin: float
    hot_kelvin: float
    pair: tuple[str, str]  # whose highest peak is compared
    is_water: bool = False

    def sized(self, atoms: int) -> Atoms:
        """Return about so many atoms of it."""
        if self.is_water:
            return water(round((atoms / 3) ** (1 / 3)))
        repeats = np.ones(3, int)
        while len(self.atoms) * repeats.prod() < 0.9 * atoms:
            repeats[(repeats * self.atoms.cell.lengths()).argmin()] += 1
        return self.atoms.repeat(repeats)


def system_named(name: str) -> System:
    if name == "water":
        return System(water(4), 300, 500, ("O", "O"), is_water=True)
    if name == "lithium":
        return System(argyrodite().repeat((2, 2, 1)), 1000, 1200, ("Li", "S"))
    return System(read(name), 300, 500, ("O", "O"))


class Bench:
    """`scale` shortens every run, and shrinks every structure, by one factor."""

    def __init__(self, system: System, teacher: GPCalculator, student: GPCalculator, path: Path, scale: float) -> None:
        record = resolve_model(path).distillation
        self._system = system
        self._teacher = teacher
        self._student = student
        self._scale = scale
        self._timestep = record["timestep_fs"] * units.fs
        self._inner_steps = record["safe_inner_steps"] or 4

    def _steps(self, picoseconds: float, timestep: float) -> int:
        return max(round(self._scale * picoseconds * PICOSECOND / timestep), 2)

    def _dynamics(self, start: Atoms, who: str, **options: object) -> Dynamics:
        """`who` is "teacher", "student" or "both"."""
        atoms = start.copy()
        atoms.calc = self._student if who == "student" else self._teacher
        if who == "both":
            options |= {"inner": self._student, "inner_steps": self._inner_steps}
        return Dynamics(atoms, options.get("inner_steps", 1) * self._timestep, seed=1, **options)

    def _settled(self, atoms: Atoms, kelvin: float, picoseconds: float) -> Atoms:
        md = self._dynamics(heat(atoms.copy(), kelvin), "student", temperature_K=kelvin, damping=50 * units.fs)
        md.run(self._steps(picoseconds, md.dt))
        return md.atoms

    def speed(self) -> None:
        for size, who, steps in ((3000, "student", 100), (648, "both", 12)):
            atoms = self._settled(self._system.sized(max(round(self._scale * size), 81)), self._system.kelvin, 0.2)
            teacher = self._dynamics(atoms, "teacher", ensemble="nve")
            other = self._dynamics(atoms, who, ensemble="nve")
            timers = (
                lambda md=teacher, size=size: _days_per_nanosecond(md, 15_000 // size),
                lambda md=other, steps=steps: _days_per_nanosecond(md, steps),
            )
            teachers, others = alternate(6 if self._scale == 1 else 1, *timers)
            name = "The student alone" if who == "student" else f"Outer steps of {other.dt / units.fs:g} fs"
            rates = f"{1 / np.median(others):.3g} ns/day against {1 / np.median(teachers):.3g}"
            print(f"{name}, {len(atoms):,} atoms: {ratio(teachers, others)}; {rates}", flush=True)

    def drift(self) -> None:
        atoms = self._settled(self._system.sized(max(round(self._scale * 648), 81)), self._system.kelvin, 2)
        md = self._dynamics(atoms, "both", ensemble="nve")
        md.run(self._steps(5, md.dt))
        found = md.get_force_differences()
        slope, _ = np.polyfit(found.steps * md.dt / PICOSECOND, found.conserved_energies / len(atoms), 1)
        run = f"{len(atoms):,} atoms, {md.dt / units.fs:g} fs, {md.get_time() / PICOSECOND:g} ps"
        print(f"Drift, {run}: {1e3 * slope:.3f} meV per atom and ps", flush=True)

    def structure(self, kelvin: float, students_ps: float, teachers_ps: float) -> None:
        """The teacher's run takes multiple time steps, and then goes on alone to give the student's errors."""
        bonds = _bonds_of(self._system.atoms)
        start = self._settled(self._system.atoms, kelvin, 5)
        reweighting = Reweighting(self._teacher, self._system.pair, kelvin)
        for who, picoseconds in (("student", students_ps), ("both", teachers_ps)):
            atoms = start
            curves = []
            broken: set[int] = set()
            for _ in range(BLOCKS):
                interval = 5 if who == "both" else 5 * self._inner_steps
                md = self._dynamics(
                    atoms, who, temperature_K=kelvin, thermostat="bussi", rdf_interval=interval, rdf_cutoff=REACH
                )
                md.attach(lambda md=md, broken=broken: broken.update(_broken(md.atoms, bonds)), 10 * interval)
                if who == "student":
                    md.attach(reweighting.add, self._steps(picoseconds / _REWEIGHTED_FRAMES, md.dt), md.atoms)
                md.run(self._steps(picoseconds / BLOCKS, md.dt))
                atoms = md.atoms
                curves.append(md.get_rdf()[self._system.pair])
            place, height = peak_of(np.mean(curves, axis=0))
            error = np.std([peak_of(curve)[1] for curve in curves], ddof=1) / np.sqrt(BLOCKS)
            name = "student" if who == "student" else "teacher"
            print(
                f"The {name}, {self._scale * picoseconds:g} ps at {kelvin:g} K: peak of {height:.3f} ± {error:.3f} at "
                f"{place:.3f} Å; {len(broken)} of {len(bonds)} bonds broken",
                flush=True,
            )
        print(reweighting.in_words(), flush=True)

        md = self._dynamics(atoms, "teacher", temperature_K=kelvin, thermostat="bussi")
        errors = []
        md.attach(lambda: errors.append(self._student.get_forces(md.atoms) - md.atoms.get_forces()), 20)
        md.run(max(round(self._scale * 1000), 20))
        rms = np.sqrt(np.mean(np.square(errors)))
        print(f"Force error on the teacher's own trajectory at {kelvin:g} K: {1e3 * rms:.1f} meV/Å", flush=True)


def _days_per_nanosecond(md: Dynamics, steps: int) -> float:
    md.run(1)  # another run may have used the pool
    started = time.perf_counter()
    md.run(steps)
    return (time.perf_counter() - started) / 86400 / (steps * md.dt / units.fs * 1e-6)


def _bonds_of(atoms: Atoms) -> np.ndarray:
    """Return [bonds, 2]. Lithium has none."""
    radii = np.where(atoms.numbers == 3, -10, 1.15 * covalent_radii[atoms.numbers])
    pairs = np.column_stack(neighbor_list("ij", atoms, radii))
    return pairs[pairs[:, 0] < pairs[:, 1]]


def _broken(atoms: Atoms, bonds: np.ndarray) -> list[int]:
    _, lengths = find_mic(atoms.positions[bonds[:, 0]] - atoms.positions[bonds[:, 1]], atoms.cell)
    return np.flatnonzero(lengths > _BROKEN * covalent_radii[atoms.numbers[bonds]].sum(axis=1)).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("system", help="water, lithium, or the file of a liquid that has oxygen")
    parser.add_argument("student", type=Path)
    parser.add_argument("--parts", nargs="*", choices=_PARTS, default=_PARTS)
    parser.add_argument("--teacher-ps", type=float, default=20, help="its run's length; a quarter of that when hot")
    parser.add_argument("--workers", type=int, help="each with one thread")
    parser.add_argument("--scale", type=float, default=1, help="below 1, for a quick try")
    args = parser.parse_args()
    system = system_named(args.system)
    machine = {} if args.workers is None else {"workers": args.workers, "threads": 1}

    with GPCalculator("sevennet-0", **machine) as teacher:
        if not args.student.exists():
            started = time.perf_counter()
            shorter = {} if args.scale == 1 else {"minutes": max(20 * args.scale, 0.5)}
            distil(system.atoms, teacher, args.student, temperature_K=system.kelvin, **shorter)
            print(f"Distilled in {(time.perf_counter() - started) / 60:.1f} minutes", flush=True)
        with GPCalculator(args.student, **machine) as student:
            bench = Bench(system, teacher, student, args.student, args.scale)
            if "speed" in args.parts:
                bench.speed()
            if "drift" in args.parts:
                bench.drift()
            if "structure" in args.parts:
                bench.structure(system.kelvin, students_ps=100, teachers_ps=args.teacher_ps)
            if "hot" in args.parts:
                bench.structure(system.hot_kelvin, students_ps=20, teachers_ps=args.teacher_ps / 4)


if __name__ == "__main__":
    main()
