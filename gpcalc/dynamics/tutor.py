"""A run's second model: a student that drives the inner steps, or a teacher that checks a student now and then."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.dynamics import pairing
from gpcalc.dynamics.arguments import count
from gpcalc.dynamics.cast import calculator_of
from gpcalc.dynamics.watch import ROWS, Watch
from gpcalc.errors import InputError
from gpcalc.motion import differences
from gpcalc.motion.state import POSITIONS
from gpcalc.pool.jobs.advance import Journey, Nesting
from gpcalc.pool.point import Point
from gpcalc.students.frames import teacher_of


class Tutor:
    """Compares the two models. `Dynamics` describes the arguments. With no second model, it has nothing to do.

    Attributes:
        inner: The student of multiple time steps, or None.
        check_interval: The steps between a teacher's checks, or 0.
        watch: What has been found.
    """

    def __init__(
        self, inner: Any, teacher: Any, check_interval: Any, difference_limit: Any, failed_frames: Any
    ) -> None:
        self.check_interval = count("check_interval", check_interval)
        if inner is not None and (teacher is not None or self.check_interval):
            raise InputError("with an inner model, atoms.calc is the teacher and checks every step: give no other")
        if teacher is not None and not self.check_interval:
            raise InputError("teacher needs a check_interval above 0")
        self.is_comparing = inner is not None or self.check_interval > 0
        self._limit, path = pairing.checked_watching(self.is_comparing, difference_limit, failed_frames)
        self.inner = None if inner is None else pairing.inner_model(inner)
        self.watch = Watch(path)
        if self.inner is not None:
            self.watch.limits = pairing.limits_of(self.inner.source, self._limit)
        self._given_teacher = teacher
        self._teacher: GPCalculator | None = None

    def accompany(self, journey: Journey, atoms: Atoms, timestep: float) -> None:
        """Give a journey the inner model, if there is one."""
        if self.inner is None:
            return
        teacher = teacher_of(calculator_of(atoms).parameters)

        def on_stop(point: Point, lengths: np.ndarray) -> None:
            step = point.common.step
            if not len(self.watch.alarm().suspects(step, atoms.numbers, lengths)):
                return
            assert point.evaluation is not None
            positions = point.arrays[POSITIONS].whole()
            frame = Atoms(atoms.numbers, positions, cell=point.common.cell, pbc=atoms.pbc, info=atoms.info)
            self.watch.judge(step, journey.step_offset, frame, lengths, point.evaluation.standard_results(), teacher)

        def on_rows(rows: np.ndarray) -> None:
            self.watch.take(rows, timestep, len(atoms), journey.step_offset)

        journey.nesting = Nesting(self.inner, self.watch.alarm, on_rows, on_stop)

    def teacher_for(self, student: GPCalculator) -> GPCalculator:
        """Return the calculator that makes the checks."""
        if self._teacher is None:
            self._teacher = pairing.checking_teacher(self._given_teacher, student)
        return self._teacher

    def check(self, atoms: Atoms, step: int, step_offset: int, timestep: float, conserved_energy: float) -> None:
        """Have the teacher look at a student's step, which the atoms are at."""
        student = calculator_of(atoms)
        teacher = self.teacher_for(student)
        forces = student.get_forces(atoms)
        lengths = differences.lengths_of(teacher.get_forces(atoms) - forces)
        squares = float(np.square(lengths).sum())
        row = differences.row(step, squares, float(lengths.max()), len(atoms), conserved_energy)
        self.watch.limits = pairing.limits_of(engine_of(student).source, self._limit)
        self.watch.take(row[None], timestep, len(atoms), step_offset)
        self.watch.judge(step, step_offset, atoms, lengths, teacher.results, teacher_of(teacher.parameters))

    def setup(self) -> dict[str, Any]:
        """Return what must be the same when a run is resumed."""
        inner = None if self.inner is None else [self.inner.source.sha256, self.inner.head, self.inner.dispersion]
        return {"inner": inner, "check_interval": self.check_interval}

    def variables(self) -> dict[str, np.ndarray]:
        return {ROWS: self.watch.rows()} if self.is_comparing else {}

    def set_variables(self, variables: Mapping[str, np.ndarray]) -> None:
        if self.is_comparing:
            if ROWS not in variables:
                raise InputError("the run was made with no inner model and no checks")
            self.watch.go_on_from(variables[ROWS])
