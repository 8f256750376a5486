"""Check the arguments of `Dynamics` that pair a student with a teacher, and fill in what the student's file knows."""

import math
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import units
from ase.data import atomic_numbers

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.catalogue.entries import find_entry
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.dynamics.arguments import count, frames_file, positive
from gpcalc.errors import InputError
from gpcalc.pool.jobs.inner import InnerModel

_MOST_INNER_STEPS = 1000


def inner_model(inner: Any) -> InnerModel:
    """Read the argument `inner`. Of a calculator, only the model and what belongs to it are taken."""
    if not isinstance(inner, GPCalculator):
        return InnerModel(resolve_model(inner))
    engine = engine_of(inner)
    return InnerModel(engine.source, engine.settings.head, engine.settings.dispersion, engine.settings.trust_checkpoint)


def checked_inner_steps(given: Any, inner: InnerModel | None, timestep: float) -> int:
    """By default an inner step is as long as it can be, up to the one with which the student was made."""
    if inner is None:
        if given is not None:
            raise InputError("inner_steps needs an inner model")
        return 1
    if given is None:
        record = inner.source.distillation
        if "timestep_fs" not in record:
            raise InputError(f"inner_steps must be given, since {inner.source.name} is not from `gpcalc distil`")
        given = max(math.ceil(round(timestep / units.fs / record["timestep_fs"], 6)), 1)
    if not 1 <= count("inner_steps", given) <= _MOST_INNER_STEPS:
        raise InputError(f"inner_steps must be from 1 to {_MOST_INNER_STEPS:,}, but is {given!r}")
    return int(given)


def calculator_like(other: GPCalculator, model: Any) -> GPCalculator:
    """Return a calculator for a model, with no head and no dispersion, and otherwise with the other's arguments."""
    return GPCalculator(model, **asdict(replace(engine_of(other).settings, head=None, dispersion=None)))


def checking_teacher(teacher: Any, student: GPCalculator) -> GPCalculator:
    """Return the calculator of the argument `teacher`. Unless it is one, its pool will be like the student's."""
    if isinstance(teacher, GPCalculator):
        return teacher
    engine = engine_of(student)
    record = engine.source.distillation
    if teacher is None:
        teacher = record.get("teacher")
        if teacher is None or find_entry(teacher) is None:
            known = f"the student's was {teacher}" if teacher else f"{engine.source.name} records none"
            raise InputError(f"checks need a teacher (--teacher), and {known}")
    calc = calculator_like(student, teacher)
    if calc.parameters["model_sha256"] == record.get("teacher_sha256"):
        calc.set(head=record.get("head"), dispersion=record.get("dispersion"))
    return calc


def limits_of(student: ModelSource, given: float | None) -> np.ndarray:
    """Return [atomic number]: the largest difference of an atom's forces that is no cause for alarm, in eV/Å."""
    limits = np.full(ATOMIC_NUMBERS, math.inf if given is None else given)
    if given is None:
        for symbol, limit in student.distillation.get("difference_limits", {}).items():
            limits[atomic_numbers[symbol]] = limit
    return limits


def checked_watching(is_compared: bool, difference_limit: Any, failed_frames: Any) -> tuple[float | None, Path | None]:
    """Return the two arguments that need a comparison of forces."""
    if not is_compared and (difference_limit is not None or failed_frames is not None):
        raise InputError("difference_limit and failed_frames need an inner model, or a check_interval above 0")
    limit = None if difference_limit is None else positive("difference_limit", difference_limit)
    return limit, None if failed_frames is None else frames_file("failed_frames", failed_frames)
