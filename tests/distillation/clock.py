"""A clock for distillations that counts their work, so that a student is as good on a busy machine as on an idle one.

By the real clock, a run of toy size makes hundreds of training steps on two idle cores. On shared ones it makes ten,
because starting the ranks takes most of its time.
"""

import importlib
import time

from gpcalc import Dynamics, GPCalculator
from gpcalc.calculator import engine_of
from gpcalc.pool.jobs import learn

_MODULES_THAT_READ_THE_CLOCK = ("distil", "examination", "rounds", "sampling", "timetable")

# Seconds per atom
_TEACHERS_STEP = 1.2e-4
_STUDENTS_STEP = 1e-5
_TRAINING_STEP = 1.5e-4


class WorkClock:
    """It takes the place of the module `time`, until the monkeypatch is undone."""

    perf_counter = staticmethod(time.perf_counter)  # the report's speeds stay real

    def __init__(self, monkeypatch):
        self.seconds = 0.0
        for name in _MODULES_THAT_READ_THE_CLOCK:
            monkeypatch.setattr(importlib.import_module(f"gpcalc.distillation.{name}"), "time", self)
        self._count_labels(monkeypatch)
        self._count_dynamics(monkeypatch)
        self._count_training(monkeypatch)

    def monotonic(self):
        return self.seconds

    def _count_labels(self, monkeypatch):
        calculate = GPCalculator.calculate

        def counted(calc, *arguments, **keywords):
            calculate(calc, *arguments, **keywords)
            self.seconds += len(calc.atoms) * _step_of(calc)

        monkeypatch.setattr(GPCalculator, "calculate", counted)

    def _count_dynamics(self, monkeypatch):
        advance = Dynamics._advance

        def counted(md, *arguments):
            first_step = md.nsteps
            try:
                advance(md, *arguments)
            finally:  # a run that explodes at once must take time too
                self.seconds += max(md.nsteps - first_step, 1) * len(md.atoms) * _step_of(md.atoms.calc)

        monkeypatch.setattr(Dynamics, "_advance", counted)

    def _count_training(self, monkeypatch):
        run = learn.run

        def counted(engine, weights, examples, shares=None):
            step = _STUDENTS_STEP if shares is None else _TRAINING_STEP
            self.seconds += step * sum(example.atoms for example in examples)
            return run(engine, weights, examples, shares)

        monkeypatch.setattr(learn, "run", counted)


def _step_of(calc):
    return _STUDENTS_STEP if engine_of(calc).source.name == "the student" else _TEACHERS_STEP
