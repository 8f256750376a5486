"""What has been measured of a student, in words."""

import math
import shlex
from pathlib import Path

from ase import units

from gpcalc.distillation.examination import SAFE_DRIFT, Comparison, Findings, OuterStep
from gpcalc.dynamics.statistics import RadialDistributions
from gpcalc.motion.recipe import PICOSECOND

GOOD = "good"
POOR = "poor"
UNSTABLE = "unstable"
UNPROVEN = "unproven"

_POOR_SHARE = 0.12  # of the teacher's RMS force
_NEGLIGIBLE_ERROR = 0.005  # eV/Å
_LEAST_STEPS = 1000  # of its own run, for a student to count as stable
_SECONDS_PER_DAY = 86400
_MOST_PAIRS = 10  # whose peaks are listed


def verdict_on(findings: Findings) -> tuple[str, str]:
    """Return one word for the student, and the reason."""
    for comparison in findings.comparisons:
        if comparison.instability:
            where = f"at {comparison.kelvin:g} K, after {comparison.student.picoseconds:.3g} ps"
            return UNSTABLE, f"{where}, {comparison.instability}"
    for comparison in findings.comparisons:
        if comparison.scores().forces > max(_POOR_SHARE * comparison.rms_force(), _NEGLIGIBLE_ERROR):
            return POOR, f"at {comparison.kelvin:g} K, its force error is {_share(comparison)} of the forces"
    shortest = min(comparison.student.picoseconds for comparison in findings.comparisons)
    if shortest * PICOSECOND < _LEAST_STEPS * findings.timestep:
        return UNPROVEN, f"there was time to run it for only {shortest:.3g} ps"
    return GOOD, f"it ran stably for {shortest:.3g} ps, and its force error is below {_POOR_SHARE:.0%} of the forces"


def advice_on(path: Path, minutes: float) -> str:
    """Say what to try with a student that is not good."""
    return (
        f"Distil on from it for longer, with --student {shlex.quote(str(path))} --minutes {max(3 * minutes, 20):g}. "
        "If that does not help, ask for fewer or lower temperatures, or for a shorter --timestep. Until then, use it "
        "only with --inner, where the forces stay the teacher's."
    )


def report_on(findings: Findings, path: Path, minutes: float) -> str:
    verdict, reason = verdict_on(findings)
    lines = [f"The student is {verdict}: {reason}."]
    if verdict != GOOD:
        lines.append(advice_on(path, minutes))

    speed = findings.speed
    per_day = [findings.timestep / units.fs * 1e-6 * _SECONDS_PER_DAY / seconds for seconds in speed[1:]]
    lines += [
        "",
        f"Speed, on {speed.atoms:,} atoms with steps of {findings.timestep / units.fs:g} fs",
        f"  teacher: {per_day[0]:.3g} ns/day",
        f"  student: {per_day[1]:.3g} ns/day, which is {speed.teacher / speed.student:.3g} times as fast",
        "",
        *_outer_steps(findings),
    ]
    for comparison in findings.comparisons:
        lines += ["", *_comparison(comparison)]
    return "\n".join(lines) + "\n"


def _share(comparison: Comparison) -> str:
    return f"{comparison.scores().forces / max(comparison.rms_force(), 1e-12):.1%}"


def _outer_steps(findings: Findings) -> list[str]:
    def femtoseconds(inner_steps: int) -> str:
        return f"{inner_steps * findings.timestep / units.fs:g}"

    def outcome(trial: OuterStep) -> str:
        if math.isinf(trial.drift):
            return f"exploded after {trial.picoseconds:.3g} ps"
        return f"{1e3 * trial.drift:+.3g} over {trial.picoseconds:.3g} ps"

    lines = [f"Multiple time steps: the energy's drift in meV per atom and ps, of which {1e3 * SAFE_DRIFT:g} is safe"]
    lines += [f"  {femtoseconds(trial.inner_steps)} fs: {outcome(trial)}" for trial in findings.outer_steps]
    safe = findings.safe_inner_steps
    if not findings.outer_steps:
        return [*lines, "  There was too little time to measure an outer step."]
    if safe is None:
        return [*lines, "  No outer step that was tried is safe."]
    lines.append(f"  The longest safe outer step is {femtoseconds(safe)} fs, with {safe} inner steps.")
    if findings.outer_steps[-1].is_safe:
        lines[-1] += " No longer one was tried."
    return lines


def _comparison(comparison: Comparison) -> list[str]:
    teacher = comparison.teacher
    student = comparison.student
    lines = [
        f"At {comparison.kelvin:g} K, on {len(comparison.examples)} frames of a trajectory of the teacher's that the "
        "student never trained on (RMSE)",
        f"  {comparison.scores().in_words()}",
        f"  The force error is {_share(comparison)} of the forces.",
    ]
    if teacher.rdf is None or student.rdf is None:
        return lines
    lines.append(
        f"The highest peaks of g(r), over {teacher.picoseconds:.3g} ps of the teacher and {student.picoseconds:.3g} ps "
        "of the student; such short runs are noisy"
    )
    pairs = [pair for pair, curve in teacher.rdf.by_pair.items() if curve.any()]
    for pair in pairs[:_MOST_PAIRS]:
        lines.append(f"  {'-'.join(pair):<5}  teacher {_peak(teacher.rdf, pair)}, student {_peak(student.rdf, pair)}")
    return lines


def _peak(rdf: RadialDistributions, pair: tuple[str, str]) -> str:
    place = rdf[pair].argmax()
    return f"{rdf[pair][place]:.3g} at {rdf.distances[place]:.2f} Å"
