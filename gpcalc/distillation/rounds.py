"""Take a distillation through its stages, and keep its files such that it can go on after a kill."""

import os
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.catalogue.source import ModelSource
from gpcalc.distillation import checkpoint, timetable
from gpcalc.distillation.cells import cells_for
from gpcalc.distillation.checkpoint import State
from gpcalc.distillation.examination import Examiner, Findings
from gpcalc.distillation.sampling import ABSURD_FORCE, GIVEN, Sampler, Walker
from gpcalc.distillation.schooling import School, new_student
from gpcalc.distillation.task import FRAMES_ENDING, Task
from gpcalc.distillation.timetable import Timetable
from gpcalc.dynamics.pairing import calculator_like
from gpcalc.errors import InputError, warn
from gpcalc.formats.frames import frames_in
from gpcalc.runtime.signals import Interrupts, Terminated
from gpcalc.students.file import Student
from gpcalc.students.frames import DIFFERENCES, append_frames, teacher_of
from gpcalc.training.job import beside

_SECONDS_PER_CHECKPOINT = 20
_MOST_HARD_WALKERS = 6
_MOST_HARD_CUTS = 20  # of large frames, since each takes a while


class Outcome(NamedTuple):
    student: Student
    limits: dict[str, float]  # the range of each element's errors, in eV/Å
    findings: Findings
    training_errors: np.ndarray  # as in `School`
    frames: int


class Rounds:
    """One job's part of a distillation. It runs once, and must be closed."""

    _table: Timetable  # `run` sets these two
    _interrupts: Interrupts

    def __init__(self, task: Task, teacher: GPCalculator, state: State, saved: Path, identity: dict[str, Any]) -> None:
        self._task = task
        self._teacher = teacher
        self._state = state
        self._saved = saved
        self._identity = identity
        self._last_save = time.monotonic()
        self._own_school: School | None = None  # once there is a student
        self._pool: GPCalculator | None = None  # the student's
        self._rng = np.random.default_rng([task.seed, round(1000 * state.seconds)])

        rng = np.random.default_rng(task.seed)
        cells, description = cells_for(task.atoms, state.cell_size, rng)
        print(f"Sampling the structure {description}", flush=True)
        walkers = [Walker(cell.copy(), kelvin) for cell in cells for kelvin in task.temperatures]
        self._hard_cells = _hard_cells(task, state.cell_size, rng)
        chosen = self._hard_cells[:: len(self._hard_cells) // _MOST_HARD_WALKERS + 1]
        walkers += [Walker(cell.copy(), max(task.temperatures)) for cell in chosen]
        _put_back(walkers, state.motion)
        self._sampler = Sampler(teacher, walkers, task.timestep, task.teachers_timestep, self._rng)

        self._frames = self._stored_frames()
        self._frames_written = len(self._frames)
        if state.student:
            student = Student.read(ModelSource(str(saved), state.student))
            self._own_school = School(student, task.earlier is None, state.errors.tolist(), self._rng)

    def close(self) -> None:
        if self._pool is not None:
            self._pool.close()

    def run(self, started: float) -> Outcome:
        """Go through the stages that are left. `started` is when this job began, by `time.monotonic`."""
        state = self._state
        self._table = Timetable(60 * self._task.minutes, started - state.seconds, state.rounds, state.place)
        with Interrupts(keep_handlers=True) as self._interrupts, self._table:
            try:
                return self._go_through_stages()
            except (KeyboardInterrupt, Terminated):
                self._save()
                print(
                    f"gpcalc: stopped after {self._state.seconds:.0f} s; run the same again to go on", file=sys.stderr
                )
                raise

    def _go_through_stages(self) -> Outcome:
        table = self._table
        self._save()
        while table.kind != timetable.EXAMINE:
            if table.kind == timetable.SEED:
                self._seed()
            elif table.kind == timetable.SAMPLE:
                self._sample(self._new_pool(self._school().student))
            else:
                self._train()
            table.next_stage()
            self._save()

        school = self._school()
        student, limits = school.graduate(engine_of(self._pool or self._new_pool(school.student)), self._frames)
        walkers = self._sampler.walkers[: len(self._task.temperatures)]
        for walker in walkers:
            self._sampler.warm_up(walker)
        examiner = Examiner(self._teacher, self._new_pool(student), self._task.timestep, table, self._rng)
        findings = examiner.examine(walkers, len(self._task.atoms))
        return Outcome(student, limits, findings, np.array(school.errors), len(self._frames))

    def _save(self) -> None:
        """Write the new frames, and then the checkpoint that counts them. An examination starts afresh."""
        table = self._table
        with self._interrupts.held():
            if self._frames_written < len(self._frames):
                append_frames(self._task.frames_path, self._frames[self._frames_written :])
                self._frames_written = len(self._frames)
                self._state = self._state._replace(frames_bytes=self._task.frames_path.stat().st_size)
            is_examined_again = table.kind == timetable.EXAMINE and self._state.place == int(table.place())
            if not is_examined_again:
                self._state = self._state._replace(
                    place=int(table.place()) if table.kind == timetable.EXAMINE else table.place(),
                    seconds=table.elapsed(),
                    motion=np.concatenate([_motion_of(walker.atoms) for walker in self._sampler.walkers]),
                )
            if self._own_school is not None:
                errors = np.reshape(self._own_school.errors, (-1, 2))
                self._state = self._state._replace(student=self._own_school.student.to_bytes(), errors=errors)
            checkpoint.save(self._saved, self._state, self._identity)
            self._last_save = time.monotonic()

    def _go_on(self, news: str) -> None:
        self._table.show(news)
        if time.monotonic() - self._last_save > _SECONDS_PER_CHECKPOINT:
            self._save()

    def _school(self) -> School:
        assert self._own_school is not None, "the first stage makes it"
        return self._own_school

    def _new_pool(self, student: Student) -> GPCalculator:
        """Start ranks with the student as it is now. That also gives its radial tables new knots."""
        self.close()
        self._pool = calculator_like(self._teacher, ModelSource("the student", student.to_bytes()))
        return self._pool

    def _seed(self) -> None:
        task = self._task
        if not self._frames:
            self._frames += self._earlier_frames() + self._given_frames()
        self._sample(student=None)
        if not self._frames:
            raise InputError("the teacher's own dynamics explodes: check the structure, temperatures and time step")
        if task.earlier is None:
            student = new_student(self._frames, task.elements, engine_of(self._teacher).start().cutoff, self._rng)
        else:
            student = Student.read(task.earlier)
        self._own_school = School(student, task.earlier is None, [], self._rng)

    def _sample(self, student: GPCalculator | None) -> None:
        if student is not None:
            student.start()
        for frame in self._sampler.sample(student, self._table):
            self._frames.append(frame)
            self._go_on(f"{len(self._frames):,} frames")

    def _train(self) -> None:
        school = self._school()
        engine = engine_of(self._pool or self._new_pool(school.student))
        for _ in school.train(engine, self._frames, self._table):
            recent = np.median([error for _, error in school.errors[-50:]])
            self._go_on(f"{1e3 * recent:.0f} meV/Å")

    def _stored_frames(self) -> list[Atoms]:
        """Cut the file back to the checkpoint, and read it."""
        path = self._task.frames_path
        size = self._state.frames_bytes
        if not size:
            path.unlink(missing_ok=True)
            return []
        if not path.exists() or path.stat().st_size < size:
            raise InputError(f"{path} has lost frames that {self._saved} counts on: delete that to start afresh")
        os.truncate(path, size)
        with path.open(encoding="utf-8") as file:
            return list(ase.io.iread(file, format="extxyz", parallel=False))

    def _given_frames(self) -> list[Atoms]:
        kelvin = max(self._task.temperatures)
        frames = [frame for cell in self._hard_cells for frame in self._sampler.label(cell, GIVEN, kelvin)]
        if len(frames) < len(self._hard_cells):
            warn(
                f"the student will not learn {len(self._hard_cells) - len(frames)} of the {len(self._hard_cells)} "
                f"frames that were given: the teacher finds forces of over {ABSURD_FORCE:g} eV/Å in them"
            )
        return frames

    def _earlier_frames(self) -> list[Atoms]:
        """Return the frames of the student that this one starts from, unless another teacher has labelled them."""
        if self._task.earlier is None:
            return []
        path = beside(Path(self._task.earlier.name), FRAMES_ENDING)
        teacher = teacher_of(self._teacher.parameters)
        frames = list(frames_in(path)) if path.exists() else []
        keys = ("teacher_sha256", "head", "dispersion")
        frames = [frame for frame in frames if all(frame.info.get(key) == teacher.get(key) for key in keys)]
        if not frames:
            warn(f"there is no {path} with this teacher's labels, so the student may forget what it has learnt")
        return frames


def _hard_cells(task: Task, size: int, rng: np.random.Generator) -> list[Atoms]:
    """Return the frames to go on from. Large ones are cut down, around the atom that was most wrong."""
    small = [frame for frame in task.hard_frames if len(frame) <= 2 * size]
    large = [frame for frame in task.hard_frames if len(frame) > 2 * size]
    cells = []
    for frame in small + large[:: len(large) // _MOST_HARD_CUTS + 1]:
        worst = int(frame.arrays[DIFFERENCES].argmax()) if frame.has(DIFFERENCES) else None
        cells += cells_for(frame, size, rng, around=worst).cells
    return cells


def _motion_of(atoms: Atoms) -> np.ndarray:
    return np.hstack([atoms.positions, atoms.arrays.get("momenta", np.full((len(atoms), 3), np.nan))])


def _put_back(walkers: list[Walker], motion: np.ndarray) -> None:
    """Give the walkers the positions and momenta of a checkpoint. Another machine may have cut other cells."""
    sizes = [len(walker.atoms) for walker in walkers]
    if len(motion) != sum(sizes):
        return
    for walker, own in zip(walkers, np.split(motion, np.cumsum(sizes)[:-1]), strict=True):
        if np.isfinite(own).all():
            walker.atoms.positions = own[:, :3]
            walker.atoms.set_momenta(own[:, 3:])
