"""Measure a finished student against its teacher, within the time of the last stage."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from gpcalc.calculator import GPCalculator
from gpcalc.distillation.sampling import Walker, is_wild
from gpcalc.distillation.schooling import LOSS_WEIGHTS, example_of
from gpcalc.distillation.timetable import Timetable
from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.dynamics.statistics import RadialDistributions
from gpcalc.dynamics.watch import drift_of
from gpcalc.errors import ExplosionError
from gpcalc.learning.examples import Example, Values
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.students.frames import labelled_frame
from gpcalc.training.scores import Scores

# eV per atom and ps, in a trial. A run should stay below 0.2e-3, and near a resonance its drift grows with time.
SAFE_DRIFT = 0.15e-3

_INNER_STEPS = (2, 3, 4, 5, 6, 8, 10, 12, 16)  # that are tried, from the third on and upwards or downwards
_LEAST_TRIAL = 100  # outer steps; fewer show no drift
_LONGEST_TRIAL = 4000  # inner steps, as are the next two
_LONGEST_TEACHERS_RUN = 40_000
_LONGEST_STUDENTS_RUN = 200_000
_PLAIN_CHANGE = 0.01  # eV per atom: a trial ends early if the energy has changed by this
_MOST_TEST_FRAMES = 200
_RDF_CUTOFF = 6.0  # Å
_TIMED_ATOMS = 3000  # at most, unless the cell has more


class OuterStep(NamedTuple):
    """A run of multiple time steps without a thermostat."""

    inner_steps: int
    picoseconds: float
    drift: float  # eV per atom and ps; infinite if it has exploded

    @property
    def is_safe(self) -> bool:
        return abs(self.drift) < SAFE_DRIFT


class Run(NamedTuple):
    picoseconds: float
    rdf: RadialDistributions | None  # None if it has exploded at once


class Comparison(NamedTuple):
    """Of a run of each model at one temperature."""

    kelvin: float
    teacher: Run
    student: Run
    instability: str | None  # what went wrong in the student's
    examples: list[Example]  # from the teacher's
    found: list[Values]  # by the student

    def scores(self) -> Scores:
        return Scores.of(self.examples, self.found, LOSS_WEIGHTS)

    def rms_force(self) -> float:
        return math.sqrt(np.mean([np.square(example.labels.forces).mean() for example in self.examples]))


class Speed(NamedTuple):
    atoms: int
    teacher: float  # seconds per step
    student: float


class Findings(NamedTuple):
    timestep: float
    speed: Speed
    outer_steps: list[OuterStep]
    comparisons: list[Comparison]

    @property
    def safe_inner_steps(self) -> int | None:
        return max((trial.inner_steps for trial in self.outer_steps if trial.is_safe), default=None)


class Examiner:
    def __init__(
        self,
        teacher: GPCalculator,
        student: GPCalculator,
        timestep: float,
        timetable: Timetable,
        rng: np.random.Generator,
    ) -> None:
        self._teacher = teacher
        self._student = student
        self._timestep = timestep
        self._timetable = timetable
        self._rng = rng
        self._exploded: list[OuterStep] = []  # outer steps that had passed their trials

    def examine(self, walkers: Sequence[Walker], users_atoms: int) -> Findings:
        """Take a walker for each temperature. The speed is measured at up to the size of the user's structure."""
        left = self._timetable.seconds_left
        self._student.start()
        speed = self._speed(walkers[0], users_atoms, seconds=0.05 * left())
        hottest = max(walkers, key=lambda walker: walker.kelvin)
        findings = Findings(self._timestep, speed, self._outer_steps(hottest, speed, seconds=0.5 * left()), [])
        for place, walker in enumerate(walkers):
            seconds = left() / (len(walkers) - place)
            findings.comparisons.append(self._compare(walker, findings.safe_inner_steps, seconds))
        trials = {trial.inner_steps: trial for trial in findings.outer_steps + self._exploded}
        return findings._replace(outer_steps=list(trials.values()))

    def _dynamics(self, walker: Walker, calc: GPCalculator, inner_steps: int | None = None, **options: Any) -> Dynamics:
        atoms = walker.atoms.copy()
        if not atoms.cell.volume:  # distribution functions need a density, though any will do
            atoms.center(vacuum=_RDF_CUTOFF / 2, axis=np.flatnonzero(~atoms.pbc))
        atoms.calc = calc
        if inner_steps is not None:
            options |= {"inner": self._student, "inner_steps": inner_steps}
        if options.get("ensemble") != "nve":
            options |= {"temperature_K": walker.kelvin, "damping": 1000 * self._timestep}
        return Dynamics(atoms, (inner_steps or 1) * self._timestep, seed=int(self._rng.integers(2**32)), **options)

    def _running(self, md: Dynamics, steps: int, seconds: float, news: str, interval: int = 0) -> Iterator[None]:
        """Yield at each stop after the start, until the steps are made or the time is over."""
        deadline = time.monotonic() + seconds
        for _ in md.stops(steps, (interval,), seconds=min(max(seconds, 0) / 10, 1)):
            if md.nsteps:
                self._timetable.show(news)
                yield
                if time.monotonic() >= deadline:
                    return

    def _speed(self, walker: Walker, users_atoms: int, seconds: float) -> Speed:
        """Time both models in turns, in a supercell that is as large as the time allows."""

        def seconds_per_step(md: Dynamics, steps: int) -> float:
            started = time.perf_counter()
            md.run(steps)
            return (time.perf_counter() - started) / steps

        atoms = walker.atoms
        probe = self._dynamics(walker, self._teacher)
        probe.run(0)
        affordable = len(atoms) * seconds / seconds_per_step(probe, 1) / 14
        while atoms.pbc.any() and 2 * len(atoms) <= min(users_atoms, _TIMED_ATOMS, affordable):
            shortest = np.where(atoms.pbc, atoms.cell.lengths(), np.inf).argmin()
            atoms = atoms.repeat(np.where(np.arange(3) == shortest, 2, 1))

        teacher, student = (
            self._dynamics(Walker(atoms, walker.kelvin), calc) for calc in (self._teacher, self._student)
        )
        teacher.run(0)
        student.run(0)
        turns = []
        with contextlib.suppress(ExplosionError):  # which a later run will report
            turns.append([seconds_per_step(teacher, 2), seconds_per_step(student, 1)])
            while len(turns) < 3:
                turns.append([seconds_per_step(teacher, 3), seconds_per_step(student, 30)])
        return Speed(len(atoms), *np.median(turns or [[np.nan, np.nan]], axis=0).tolist())

    def _outer_steps(self, walker: Walker, speed: Speed, seconds: float) -> list[OuterStep]:
        """Try longer steps while they are safe, or shorter ones until one is."""
        deadline = time.monotonic() + seconds
        trials: list[OuterStep] = []
        place = 2
        while 0 <= place < len(_INNER_STEPS) and len({trial.is_safe for trial in trials}) < 2:
            left = deadline - time.monotonic()
            inner_steps = _INNER_STEPS[place]
            per_step = (speed.teacher + inner_steps * speed.student) * len(walker.atoms) / speed.atoms
            trial = self._trial(walker, inner_steps, min(max(left / 2, 1.5 * _LEAST_TRIAL * per_step), left))
            if trial is None:
                break
            trials.append(trial)
            place += 1 if trial.is_safe else -1
        return sorted(trials)

    def _trial(self, walker: Walker, inner_steps: int, seconds: float) -> OuterStep | None:
        """Return None if the time is too short to tell."""
        md = self._dynamics(walker, self._teacher, inner_steps, ensemble="nve")
        atoms = len(md.atoms)
        news = f"an outer step of {md.dt / units.fs:g} fs"
        has_changed = False
        try:
            for _ in self._running(md, _LONGEST_TRIAL // inner_steps, seconds, news):
                has_changed = np.ptp(md.get_force_differences().conserved_energies) > _PLAIN_CHANGE * atoms
                if has_changed:
                    break
        except ExplosionError:
            return OuterStep(inner_steps, md.get_time() / PICOSECOND, math.inf)
        if md.nsteps < _LEAST_TRIAL and not has_changed:
            return None
        found = md.get_force_differences()
        drift = drift_of(md.dt * found.steps, found.conserved_energies, atoms)
        return OuterStep(inner_steps, md.get_time() / PICOSECOND, drift)

    def _compare(self, walker: Walker, inner_steps: int | None, seconds: float) -> Comparison:
        deadline = time.monotonic() + seconds
        examples, teachers = self._teachers_run(walker, inner_steps, 0.65 * seconds)
        found = []
        for example in examples:
            structure = example.structure
            atoms = Atoms(structure.numbers, structure.positions, cell=structure.cell, pbc=structure.pbc)
            forces = self._student.get_forces(atoms)
            found.append(Values(self._student.results["energy"], forces, self._student.results.get("stress")))
        students, instability = self._students_run(walker, deadline - time.monotonic())
        return Comparison(walker.kelvin, teachers, students, instability, examples, found)

    def _teachers_run(self, walker: Walker, inner_steps: int | None, seconds: float) -> tuple[list[Example], Run]:
        """With a safe outer step, the teacher's distribution is sampled that much faster."""
        md = self._dynamics(walker, self._teacher, inner_steps, rdf_interval=3, rdf_cutoff=_RDF_CUTOFF)
        steps = _LONGEST_TEACHERS_RUN // (inner_steps or 1)
        examples = []
        deadline = time.monotonic() + seconds
        try:
            for _ in self._running(md, steps, seconds, f"the teacher at {walker.kelvin:g} K", interval=10):
                examples.append(example_of(labelled_frame(md.atoms, self._teacher.results, {})))
        except ExplosionError:
            if inner_steps is None:
                raise
            self._exploded.append(OuterStep(inner_steps, md.get_time() / PICOSECOND, math.inf))
            return self._teachers_run(walker, None, deadline - time.monotonic())
        examples = examples[len(examples) // 10 :]  # the run has started from a frame of the training
        return examples[:: len(examples) // _MOST_TEST_FRAMES + 1], Run(md.get_time() / PICOSECOND, md.get_rdf())

    def _students_run(self, walker: Walker, seconds: float) -> tuple[Run, str | None]:
        md = self._dynamics(
            walker, self._student, rdf_interval=20, rdf_cutoff=_RDF_CUTOFF, teacher=self._teacher, check_interval=200
        )
        instability = None
        try:
            for _ in self._running(md, _LONGEST_STUDENTS_RUN, seconds, f"the student at {walker.kelvin:g} K"):
                largest = md.get_force_differences().largest[-1]
                if is_wild(largest, self._teacher.results["forces"]):
                    instability = f"a force was {largest:.3g} eV/Å from the teacher's"
                    break
        except ExplosionError:
            instability = "it exploded"
        return Run(md.get_time() / PICOSECOND, md.get_rdf() if md.nsteps else None), instability
