"""Make a small model for one system, from labels that a large one gives it."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.distillation import checkpoint, report
from gpcalc.distillation.cells import cells_for
from gpcalc.distillation.checkpoint import State
from gpcalc.distillation.results import Distilled, finish
from gpcalc.distillation.rounds import Rounds
from gpcalc.distillation.task import Task
from gpcalc.distillation.timetable import rounds_for
from gpcalc.domain.elements import check_elements
from gpcalc.errors import GPCalcWarning, InputError, warn
from gpcalc.runtime.files import alone
from gpcalc.students.frames import teacher_of
from gpcalc.training import job

_USUAL_CELL = 200  # atoms
_SMALLEST_CELL = 64
_WISHED_EVALUATIONS = 2000  # of the teacher, if it had all the time; with fewer, the cells are made smaller
_LEAST_EVALUATIONS = 60
# Sampling and examining provoke these on purpose, and the report says what came of them.
_EXPECTED_WARNINGS = r"atoms .* apart|from step .* drifts|at step .* out of its range"


def distil(
    structure: Any,
    model: Any = "sevennet-0",
    output: str | os.PathLike = "student.safetensors",
    *,
    temperature_K: float | Sequence[float],
    minutes: float = 20,
    timestep: float | None = None,
    student: str | os.PathLike | None = None,
    frames: Any = None,
    seed: int = 0,
    overwrite: bool = False,
    **calculator: Any,
) -> Distilled:
    """Make a student: a small, fast model that follows a teacher in one system. It needs no data.

    ```python
    result = distil(atoms, "sevennet-0", "student.safetensors", temperature_K=300)
    atoms.calc = GPCalculator(result.path)
    ```

    It prints its progress and a report. After a kill, the same call goes on from its checkpoint. The result has these
    attributes:

    | Attribute | Meaning |
    |---|---|
    | `path` | The student. |
    | `frames` | What the teacher has labelled, as an extended XYZ file beside it. |
    | `report`, `picture` | The report's text, and the path of its PNG file. |
    | `verdict` | `"good"`, `"unproven"`, `"poor"` or `"unstable"`. All but the first also give a warning. |
    | `errors` | The root-mean-square errors on new frames, at their worst: `energy` in eV/atom, and `forces`. |
    | `speed_up` | The teacher's time per step over the student's. |
    | `timestep` | The student's, in ASE's units. |
    | `inner_steps` | How many of those make the longest safe outer step, or None if none was found. |

    Args:
        structure: ASE's `Atoms`, or a file, whose last frame is taken. It may have any size.
        model: The teacher: what `GPCalculator` takes as its model, or such a calculator, whose pool is then used.
        output: The student's file.
        temperature_K: One or more at which the student will be used. It is also taught hotter ones.
        minutes: How long the whole job takes.
        timestep: Of the student's dynamics, in ASE's units. By default it is 0.5 fs with hydrogen, 1 fs with another
            element up to neon, and otherwise 2 fs.
        student: An earlier student to go on from, together with its frames.
        frames: Further structures to learn, such as a run's `failed_frames`: a file, or a list of files or `Atoms`.
        seed: Decides the cells, the first weights and the noise. The result also depends on the machine's speed.
        overwrite: Whether to replace the output, and a checkpoint that belongs to another job.
        **calculator: Arguments of `GPCalculator` for the teacher, such as `head`, `dispersion` and `workers`.

    Returns:
        Where the results are, and how good they are.

    Raises:
        InputError: If an argument is bad, or the teacher is too slow for so few minutes. Nothing has been made then.
        ModelError: If the teacher cannot be read, or training diverges.
    """
    started = time.monotonic()
    task = Task.checked(
        structure=structure,
        output=output,
        temperature_K=temperature_K,
        minutes=minutes,
        timestep=timestep,
        student=student,
        frames=frames,
        seed=seed,
        overwrite=overwrite,
    )
    saved = job.beside(task.path, ".checkpoint.npz")
    with job.calculator_for(model, calculator) as teacher, alone(task.path, "training"):
        identity = task.identity() | {"teacher": teacher_of(teacher.parameters) | {"teacher": None}}
        state = _stored_state(task, saved, identity, overwrite)
        engine = engine_of(teacher)
        for atoms in [task.atoms, *task.hard_frames]:
            check_elements(atoms.numbers, engine.start().elements, engine.source.name)
        with _without_expected_warnings():
            state = state or State(_affordable_size(task, teacher), rounds_for(task.minutes))
            with contextlib.closing(Rounds(task, teacher, state, saved, identity)) as rounds:
                outcome = rounds.run(started)
        result = finish(task, teacher, outcome)
        saved.unlink()
    if result.verdict != report.GOOD:
        warn(" ".join(result.report.splitlines()[:2]))
    return result


@contextlib.contextmanager
def _without_expected_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _EXPECTED_WARNINGS, GPCalcWarning)
        yield


def _stored_state(task: Task, saved: Path, identity: dict[str, Any], may_drop: bool) -> State | None:
    if not saved.exists():
        if task.frames_path.exists() and not may_drop:
            raise InputError(f"{task.frames_path} exists: choose another name, or pass --overwrite (overwrite=True)")
        return None
    try:
        state = checkpoint.load(saved, identity)
    except InputError:
        if not may_drop:
            raise
        saved.unlink()
        return None
    print(f"Resuming from {saved}, after {state.seconds:.0f} s", flush=True)
    return state


def _affordable_size(task: Task, teacher: GPCalculator) -> int:
    """Time the teacher, and return how many atoms a cell should have.

    Raises:
        InputError: If even the smallest cells would get too few labels.
    """
    for size in (_USUAL_CELL, _SMALLEST_CELL):
        cell = cells_for(task.atoms, size, np.random.default_rng(task.seed)).cells[0]
        teacher.get_forces(cell)  # the first step also compiles and plans
        cell.positions += 1e-3
        started = time.monotonic()
        teacher.get_forces(cell)
        seconds = time.monotonic() - started
        if _WISHED_EVALUATIONS * seconds <= 60 * task.minutes:
            return size
    if _LEAST_EVALUATIONS * seconds > 60 * task.minutes:
        raise InputError(
            f"the teacher takes {seconds:.3g} s for {len(cell):,} atoms, and no smaller cell can be cut from the "
            f"structure. Give a smaller one, or at least {math.ceil(_LEAST_EVALUATIONS * seconds / 60):,} minutes; "
            f"a good student needs about {math.ceil(_WISHED_EVALUATIONS * seconds / 60):,}"
        )
    return _SMALLEST_CELL
