"""The panels that show a log's columns against time."""

from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from gpcalc.runs.log import ANGLE_COLUMNS, DEVIATION_COLUMN, DIFFERENCE_COLUMNS, LENGTH_COLUMNS, STRESS_COLUMNS
from gpcalc.runs.table import Columns

_MOST_SPEEDS = 100  # the speed is averaged over at most this many stretches of the run
_NS_PER_DAY = 86400 / 1000  # in one ps per second
_ROUNDING = 1e-10  # a column that changes by less than this share of itself is constant


class Panel(NamedTuple):
    """Some columns on one pair of axes."""

    label: str
    curves: dict[str, str | None]  # each column, and its name in the legend
    only_if_changing: bool = False

    def is_in(self, columns: Columns) -> bool:
        """Whether the columns have something for this panel to show."""
        if not all(name in columns for name in self.curves):
            return False
        return not self.only_if_changing or any(_changes(columns[name]) for name in self.curves)

    def draw(self, axes: Axes, columns: Columns) -> None:
        for name, legend_entry in self.curves.items():
            is_known = np.isfinite(columns[name])
            marker = "o" if is_known.sum() == 1 else None  # a line through one point is invisible
            axes.plot(columns["time_ps"][is_known], columns[name][is_known], label=legend_entry, marker=marker)
        axes.set(xlabel="Time, ps", ylabel=self.label)
        axes.ticklabel_format(useOffset=False)
        if len(self.curves) > 1:
            # It lies above the panel, where it hides no curve.
            axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=6, frameon=False, borderaxespad=0, fontsize=9)


THERMODYNAMICS = (
    Panel("Temperature, K", {"temperature_K": None}),
    Panel("Energy, eV", {"potential_eV": "potential", "total_eV": "total"}),
    Panel("Pressure, GPa", {"pressure_GPa": None}),
    Panel("Density, g/cm³", {"density_g_cm3": None}, only_if_changing=True),
)
FURTHER = (
    Panel("Conserved energy, eV", {"conserved_eV": None}),
    Panel("Student's force error, eV/Å", dict(zip(DIFFERENCE_COLUMNS, ("RMS", "largest"), strict=True))),
    Panel("Committee's force deviation, eV/Å", {DEVIATION_COLUMN: "largest"}),
    Panel("Stress, GPa", {name: name.split("_")[1] for name in STRESS_COLUMNS}),
    Panel("Volume, Å³", {"volume_A3": None}, only_if_changing=True),
    Panel("Cell lengths, Å", dict(zip(LENGTH_COLUMNS, "abc", strict=True)), only_if_changing=True),
    Panel("Cell angles, °", dict(zip(ANGLE_COLUMNS, "αβγ", strict=True)), only_if_changing=True),
    Panel("Speed, ns/day", {"speed": None}),
)


def _changes(values: np.ndarray) -> bool:
    return np.nanmax(values) - np.nanmin(values) > _ROUNDING * np.nanmax(abs(values))


def with_speed(columns: Columns) -> Columns:
    """Add the column "speed", in ns/day, if the wall time gives it. It has a number at the end of each stretch."""
    if "wall_time_s" not in columns:
        return columns
    timed = np.flatnonzero(np.isfinite(columns["wall_time_s"]))
    ends = timed[np.linspace(0, len(timed) - 1, min(len(timed), _MOST_SPEEDS + 1)).round().astype(int)]
    picoseconds = np.diff(columns["time_ps"][ends])
    seconds = np.diff(columns["wall_time_s"][ends])
    took_time = seconds != 0
    if not took_time.any():
        return columns
    speed = np.full(len(columns["time_ps"]), np.nan)
    speed[ends[1:][took_time]] = _NS_PER_DAY * picoseconds[took_time] / seconds[took_time]
    return columns | {"speed": speed}
