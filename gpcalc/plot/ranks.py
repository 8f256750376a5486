"""Pictures of how a calculator has divided the atoms among its ranks, and of where their time goes."""

from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpcalc.calculator import GPCalculator
from gpcalc.domain.layout import Layout
from gpcalc.errors import InputError

_NOTHING_TO_DRAW = "there is nothing to draw yet: let the calculator compute a structure first"

_MOST_POINTS = 20_000  # atoms in one picture
_SLICE_SHARE = 0.4  # a slice reaches this share of the domain's depth to each side of its middle
_LEAST_SLICE_REACH = 3.0  # Å

# The areas of markers, in matplotlib's points².
_ALL_MARKERS_AREA = 20_000
_LEAST_MARKER_AREA = 1
_MOST_MARKER_AREA = 80
_LEGEND_MARKER_AREA = 40


def domains(calc: GPCalculator, rank: int = 0) -> Figure:
    """Draw how the last structure was divided among the ranks.

    Both panels show the same slice through the middle of one rank's atoms, as they lay when the neighbour lists were
    last built. On the left, atoms are coloured by their owner. On the right are that rank's owned atoms and its ghosts,
    which are the other ranks' atoms that it needs.

    Args:
        calc: A calculator that has computed a structure.
        rank: The rank whose atoms the slice goes through.

    Returns:
        A figure with the two panels.

    Raises:
        InputError: If the calculator has computed no atoms yet, or has no such rank.
    """
    layout, reach = _last_layout_and_reach(calc)
    ranks = len(layout.owned)
    if rank not in range(ranks):
        raise InputError(f"rank must be from 0 to {ranks - 1}, but is {rank!r}")
    owned = layout.owned[rank]
    ghosts = layout.ghosts_of(rank, reach)
    owners = layout.to_caller_order([np.full(len(atoms), owner) for owner, atoms in enumerate(layout.owned)])
    view = _slice_through(layout, rank)

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4.8), sharex=True, sharey=True, layout="constrained")
    marker_area = np.clip(_ALL_MARKERS_AREA / len(view.atoms), _LEAST_MARKER_AREA, _MOST_MARKER_AREA)
    palette = plt.get_cmap("tab10" if ranks <= 10 else "tab20")
    colours = np.array(palette(np.arange(ranks) % palette.N))

    x, y = view.points[view.atoms].T
    left.scatter(x, y, s=marker_area, c=colours[owners[view.atoms]], linewidths=0)
    noun = "rank" if ranks == 1 else "ranks"
    left.set_title(f"{len(owners):,} atoms on {ranks} {noun}")

    # Each kind of atom is drawn over those before it. To matplotlib, a number in a string is a shade of grey.
    kinds = [
        ("other atoms", view.atoms, "0.88"),
        (f"{len(ghosts):,} ghosts", ghosts, "0.25"),
        (f"{len(owned):,} owned", owned, colours[rank]),
    ]
    for label, atoms, colour in kinds:
        x, y = view.points[np.intersect1d(atoms, view.atoms)].T
        right.scatter(x, y, s=marker_area, color=colour, linewidths=0, label=label)
    right.set_title(f"The halo of rank {rank}")

    marker_scale = (_LEGEND_MARKER_AREA / marker_area) ** 0.5
    figure.legend(loc="outside lower right", ncols=3, markerscale=marker_scale, frameon=False)
    across, up = view.axis_names
    left.set(xlabel=f"{across}, Å", ylabel=f"{up}, Å", aspect="equal")
    right.set(xlabel=f"{across}, Å", aspect="equal")
    return figure


def _last_layout_and_reach(calc: GPCalculator) -> tuple[Layout, float]:
    """Return the layout of the calculator's last structure, and how far its neighbour lists reach, in Å."""
    if calc._evaluation is None or calc._engine.ready is None:
        raise InputError(_NOTHING_TO_DRAW)
    layout = calc._evaluation.layout
    if len(layout.reference.numbers) == 0:
        raise InputError(_NOTHING_TO_DRAW)
    return layout, calc._engine.ready.cutoff + calc._engine.settings.skin


class _Slice(NamedTuple):
    """A slab of a structure, seen along one of the Cartesian axes."""

    atoms: np.ndarray  # the indices of the atoms in the slab
    points: np.ndarray  # [all atoms, 2], Å: where each atom is drawn
    axis_names: list[str]  # of the two axes that are drawn


def _slice_through(layout: Layout, rank: int) -> _Slice:
    """Choose a slab through the middle of a rank's atoms that shows as many domains as it can."""
    lattice = layout.lattice
    wrapped = lattice.wrap(lattice.fractional(layout.reference.positions), layout.origin)
    positions = lattice.cartesian(wrapped - layout.origin)

    # Look along the axis in which the domains' centres differ least. Among equals, take the shortest.
    centres = np.array([positions[atoms].mean(axis=0) for atoms in layout.owned if len(atoms) > 0])
    tie_breaker = 0.01 * np.ptp(positions, axis=0)
    depth_axis = int(np.argmin(centres.std(axis=0) + tie_breaker))

    depths = positions[:, depth_axis]
    owned = layout.owned[rank]
    domain_depths = depths[owned] if len(owned) > 0 else depths
    distances = abs(depths - np.median(domain_depths))
    reach = max(_SLICE_SHARE * np.ptp(domain_depths), _LEAST_SLICE_REACH)
    drawable_share = min(_MOST_POINTS / len(positions), 1)
    reach = min(reach, np.quantile(distances, drawable_share))

    axis_names = ["x", "y", "z"]
    del axis_names[depth_axis]
    return _Slice(
        atoms=np.flatnonzero(distances <= reach),
        points=np.delete(positions, depth_axis, axis=1),
        axis_names=axis_names,
    )


def timings(calc: GPCalculator) -> Figure:
    """Draw a bar for each rank with its mean time per step, divided into the phases of `calc.report()`.

    Args:
        calc: A calculator that has computed a structure.

    Returns:
        A figure with one panel.

    Raises:
        InputError: If the calculator has computed nothing yet.
    """
    report = calc.report()
    if report.steps == 0:
        raise InputError(_NOTHING_TO_DRAW)
    ranks = len(report.ranks)
    height = min(1.8 + 0.35 * ranks, 9)  # inches: the margins, and a row for each rank
    figure, axes = plt.subplots(figsize=(8, height), layout="constrained")

    bar_ends = np.zeros(ranks)
    phases = report.ranks[0].seconds
    for index, phase in enumerate(phases):
        milliseconds = np.array([1e3 * rank.seconds[phase] / report.steps for rank in report.ranks])
        if milliseconds.any():
            # The colour goes by the index, so that a phase has the same one in every figure.
            axes.barh(np.arange(ranks), milliseconds, left=bar_ends, label=phase, color=f"C{index}")
        bar_ends += milliseconds

    axes.set(xlabel="Time per step, ms", ylabel="Rank", ylim=(ranks - 0.5, -0.5))  # rank 0 is at the top
    axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set_title(f"{Path(report.model).name}, mean of {report.steps:,} steps", parse_math=False)
    figure.legend(loc="outside lower center", ncols=len(phases), frameon=False, columnspacing=1)
    return figure
