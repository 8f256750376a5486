"""The picture of a distillation: the student's learning, its errors, its outer steps and its distributions."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpcalc.dynamics.statistics import RadialDistributions

_COLUMNS = 3
_MOST_POINTS = 20_000
_STRETCHES = 60  # over which the learning curve is averaged
_MOST_PAIRS = 9

Distributions = tuple[float, RadialDistributions, RadialDistributions]  # a temperature, the teacher's, the student's


def distillation_figure(
    title: str,
    errors: np.ndarray,
    forces: np.ndarray,
    drifts: dict[float, float],
    safe_drift: float,
    distributions: Sequence[Distributions],
) -> Figure:
    """Draw three panels about the student, and one for each pair of elements.

    Args:
        title: It is shown as it is.
        errors: [steps, 2]: the seconds, and the force error of a batch in eV/Å.
        forces: [2, components]: the teacher's and the student's, in eV/Å.
        drifts: By the outer step in fs, in eV per atom and ps.
        safe_drift: The same.
        distributions: Of each temperature.
    """
    pairs = [pair for _, teacher, _ in distributions[:1] for pair, curve in teacher.by_pair.items() if curve.any()]
    pairs = pairs[:_MOST_PAIRS]
    rows = 1 + math.ceil(len(pairs) / _COLUMNS)
    figure = Figure(figsize=(4 * _COLUMNS, 0.4 + 3.2 * rows), layout="constrained")
    figure.suptitle(title, parse_math=False)

    axes = figure.add_subplot(rows, _COLUMNS, 1)
    stretches = np.array_split(errors, min(_STRETCHES, len(errors)))
    seconds, medians = np.transpose([np.median(stretch, axis=0) for stretch in stretches])
    axes.plot(seconds / 60, 1e3 * medians, marker=".")
    axes.set(xlabel="Minutes", ylabel="Force RMSE in training, meV/Å", yscale="log" if medians.all() else "linear")

    axes = figure.add_subplot(rows, _COLUMNS, 2)
    teachers, students = forces[:, :: forces.shape[1] // _MOST_POINTS + 1]
    axes.plot(teachers, 1e3 * (students - teachers), ".", markersize=2)
    axes.set(xlabel="The teacher's force on new frames, eV/Å", ylabel="The student's error, meV/Å")

    _draw_drifts(figure.add_subplot(rows, _COLUMNS, 3), drifts, safe_drift)
    for place, pair in enumerate(pairs, start=_COLUMNS + 1):
        axes = figure.add_subplot(rows, _COLUMNS, place)
        for index, (kelvin, teacher, student) in enumerate(distributions):
            axes.plot(teacher.distances, teacher[pair], f"C{index}", lw=4, alpha=0.3, label=f"Teacher, {kelvin:g} K")
            axes.plot(student.distances, student[pair], f"C{index}", lw=1, label=f"Student, {kelvin:g} K")
        if axes.get_ylim()[1] > 10:  # a bond's peak would dwarf the rest
            axes.set_yscale("symlog", linthresh=1)
        axes.set(xlabel="Distance, Å", ylabel=f"g(r) of {'–'.join(pair)}", ylim=(0, None))
        axes.legend(frameon=False)
    return figure


def _draw_drifts(axes: Axes, drifts: dict[float, float], safe_drift: float) -> None:
    axes.axhline(1e3 * safe_drift, color="0.5", linestyle=":", label="Safe below")
    finite = {step: drift for step, drift in drifts.items() if math.isfinite(drift)}
    axes.plot(list(finite), [1e3 * abs(drift) for drift in finite.values()], "o-", label="Measured")
    for step in drifts.keys() - finite.keys():
        axes.axvline(step, color="C3", label="Exploded")
    axes.set(xlabel="Outer step, fs", ylabel="Drift, meV per atom and ps", ylim=(0, None))
    axes.legend(frameon=False)
