"""Pictures of what a run has recorded."""

import math
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpcalc.errors import InputError
from gpcalc.plot import log_panels, statistics_panels
from gpcalc.runs.conductivity import Conductivity, estimate
from gpcalc.runs.green_kubo import Run, thermal_conductivity
from gpcalc.runs.outputs import LOG
from gpcalc.runs.records import Records
from gpcalc.runs.table import read_log


def thermodynamics(log: str | os.PathLike) -> Figure:
    """Draw a run's temperature, energies, pressure and density against time.

    There is a panel for each of these that the log holds. The density is left out if it is constant. The run may still
    be going on.

    Args:
        log: The directory of a `CheckpointedRun` or of `gpcalc md`, or its log.csv, or the `logfile` of ASE's dynamics.

    Returns:
        A figure with the panels one above the other.

    Raises:
        InputError: If the file is no such log, or has no rows yet.
    """
    path = Path(log)
    if path.is_dir():
        path = path / LOG
    columns = read_log(path)
    panels = [panel for panel in log_panels.THERMODYNAMICS if panel.is_in(columns)]
    if not panels:
        raise InputError(f"{path} has no rows of a run's log.csv, or of the log of ASE's dynamics")

    height = 0.6 + 1.8 * len(panels)  # inches: the margins, and the panels
    figure, grid = plt.subplots(len(panels), sharex=True, squeeze=False, figsize=(7, height), layout="constrained")
    for axes, panel in zip(grid[:, 0], panels, strict=True):
        panel.draw(axes, columns)
        axes.label_outer()
    figure.align_ylabels()
    return figure


def overview(directory: str | os.PathLike) -> Figure:
    """Draw all that a run has recorded, as `gpcalc plot` does.

    There are panels for the columns of its log, for its mean squared displacements, for its radial distribution
    functions and for its thermal conductivity. A cell that does not change is left out. If the run has no log, its
    trajectory stands in for that.

    Args:
        directory: That of a `CheckpointedRun` or of `gpcalc md`. The run may still be going on.

    Returns:
        A figure with the panels in two columns.

    Raises:
        InputError: If the directory holds no run, or the run has recorded nothing.
    """
    records = Records.read(Path(directory))
    _painters(records)  # a refusal must not leave an empty figure for a notebook to show
    figure = plt.figure()
    draw_records(figure, records)
    return figure


def conductivity(runs: Run | Iterable[Run]) -> Figure:
    """Draw the running integral of Green and Kubo's formula, with its error band.

    Args:
        runs: As for `gpcalc.thermal_conductivity`.

    Returns:
        A figure with one panel.

    Raises:
        InputError: If the runs cannot be averaged, or have too few samples.
    """
    result = thermal_conductivity(runs)
    _check_has_curve(result)
    figure = plt.figure()
    draw_conductivity(figure, result)
    return figure


def _check_has_curve(result: Conductivity) -> None:
    if not len(result.lags):
        raise InputError(f"there is {result}")


def draw_conductivity(figure: Figure, result: Conductivity) -> None:
    """Fill an empty figure as `conductivity` does."""
    _check_has_curve(result)
    figure.set_size_inches(7, 4)
    figure.set_layout_engine("constrained")
    statistics_panels.draw_conductivity(figure.add_subplot(), result)


def draw_records(figure: Figure, records: Records) -> None:
    """Fill an empty figure with the panels of `overview`."""
    painters = _painters(records)
    rows = math.ceil(len(painters) / 2)
    figure.set_size_inches(12, 0.5 + 2.8 * rows)
    figure.set_layout_engine("constrained")
    figure.suptitle(records.folder.resolve().name, parse_math=False)
    for place, paint in enumerate(painters, start=1):
        paint(figure.add_subplot(rows, 2, place))
    figure.align_ylabels()


def _painters(records: Records) -> list[Callable[[Axes], None]]:
    """Return, for each panel that the records can fill, the function that draws it."""
    columns = log_panels.with_speed(records.columns)
    panels = [panel for panel in log_panels.THERMODYNAMICS + log_panels.FURTHER if panel.is_in(columns)]
    painters: list[Callable[[Axes], None]] = [partial(panel.draw, columns=columns) for panel in panels]
    if records.msd is not None and statistics_panels.has_moved(records.msd):
        painters.append(partial(statistics_panels.draw_displacements, msd=records.msd))
    if records.rdf is not None:
        for pairs in statistics_panels.pairs_by_panel(records.rdf):
            painters.append(partial(statistics_panels.draw_distributions, rdf=records.rdf, pairs=pairs))
    if records.fluxes is not None and records.fluxes.volumes.all():
        result = estimate([records.fluxes])
        if len(result.lags):
            painters.append(partial(statistics_panels.draw_conductivity, result=result))
    if not painters:
        raise InputError(f"the run in {records.folder} has recorded nothing to draw: no rows, frames or statistics")
    return painters
