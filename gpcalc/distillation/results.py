"""The files that a distillation ends with, and what it returns."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from ase import units
from ase.data import chemical_symbols

from gpcalc.calculator import GPCalculator, engine_of
from gpcalc.catalogue.converted import DISTILLATION
from gpcalc.distillation import report, sampling
from gpcalc.distillation.examination import SAFE_DRIFT, Findings
from gpcalc.distillation.rounds import Outcome
from gpcalc.distillation.task import Task
from gpcalc.runtime.files import replacing
from gpcalc.students.frames import teacher_of
from gpcalc.training import job, record
from gpcalc.training.scores import pairs_of


@dataclass(frozen=True)
class Distilled:
    """`distil` describes the attributes."""

    path: Path
    frames: Path
    picture: Path
    report: str
    verdict: str
    errors: dict[str, float]
    speed_up: float
    timestep: float
    inner_steps: int | None


def finish(task: Task, teacher: GPCalculator, outcome: Outcome) -> Distilled:
    """Write the report, the picture and the student."""
    student, limits, findings, training_errors, frames = outcome
    verdict, _ = report.verdict_on(findings)
    all_scores = [comparison.scores() for comparison in findings.comparisons]
    errors = {kind: max(getattr(scores, kind) for scores in all_scores) for kind in ("energy", "forces")}
    timestep_fs = round(task.timestep / units.fs, 9)
    inner_steps = findings.safe_inner_steps
    taught_by = teacher_of(teacher.parameters)
    facts = taught_by | {
        "labels": "model-labelled",
        "elements": [chemical_symbols[number] for number in student.design.elements],
        "formula": task.atoms.get_chemical_formula(),
        "cell": task.atoms.cell.array.tolist(),
        "pbc": task.atoms.pbc.tolist(),
        **{name: np.asarray(task.atoms.info[name]).tolist() for name in ("charge", "spin") if name in task.atoms.info},
        "temperatures_K": task.temperatures,
        "hottest_K": sampling.hottest_for(max(task.temperatures)),
        "timestep_fs": timestep_fs,
        "safe_inner_steps": inner_steps,
        "difference_limits": limits,
        "frames": frames,
        "minutes": task.minutes,
        "rmse": errors,
        "verdict": verdict,
    }
    origin, licence, citations = record.inheritance_of(engine_of(teacher).source)
    details = {
        "base_model": taught_by["teacher"],
        "base_sha256": taught_by["teacher_sha256"],
        "licence": licence,
        DISTILLATION: json.dumps(facts | {"citations_of_teacher": citations}),
    }

    title = f"{task.path.name}, a student of {taught_by['teacher']} for {facts['formula']}"
    text = report.report_on(findings, task.path, task.minutes)
    picture = job.beside(task.path, ".png")
    report_path = job.beside(task.path, ".report.txt")
    _draw(picture, title, findings, training_errors)
    with replacing(report_path) as partial:
        partial.write_text(f"{title}\nThe licence is the teacher's: {licence}\n\n{text}", encoding="utf-8")
    with replacing(task.path) as partial:
        partial.write_bytes(student.to_bytes(origin, details))
    print(f"\n{text}\nWrote {task.path}, and beside it {frames:,} model-labelled frames, the report and a picture.")
    print(f"The licence is the teacher's: {licence}", flush=True)
    speed_up = findings.speed.teacher / findings.speed.student
    return Distilled(task.path, task.frames_path, picture, text, verdict, errors, speed_up, task.timestep, inner_steps)


def _draw(path: Path, title: str, findings: Findings, training_errors: np.ndarray) -> None:
    from gpcalc.plot.distillation import distillation_figure  # a refusal should not wait for matplotlib's import

    comparisons = findings.comparisons
    figure = distillation_figure(
        title,
        training_errors,
        forces=np.hstack([pairs_of(own.examples, own.found)["forces"] for own in comparisons]),
        drifts={trial.inner_steps * findings.timestep / units.fs: trial.drift for trial in findings.outer_steps},
        safe_drift=SAFE_DRIFT,
        distributions=[
            (own.kelvin, own.teacher.rdf, own.student.rdf) for own in comparisons if own.teacher.rdf and own.student.rdf
        ],
    )
    with replacing(path) as partial:
        figure.savefig(partial, dpi=110)
