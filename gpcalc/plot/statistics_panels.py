"""The panels that show a run's mean squared displacements and radial distribution functions."""

from typing import Literal

from matplotlib.axes import Axes

from gpcalc.dynamics.statistics import MeanSquaredDisplacements, RadialDistributions
from gpcalc.runs import diffusion
from gpcalc.runs.log import PICOSECOND

_LEGEND_ROWS = 6


def has_moved(msd: MeanSquaredDisplacements) -> bool:
    """Whether there is anything to draw on a logarithmic axis."""
    return any(curve.any() for curve in msd.by_element.values())


def draw_displacements(axes: Axes, msd: MeanSquaredDisplacements) -> None:
    """Draw each element's curve on logarithmic axes. A broad band marks the window that has given its coefficient."""
    lags = msd.times[1:] / PICOSECOND
    for symbol, curve in msd.by_element.items():
        (line,) = axes.plot(lags, curve[1:], label=symbol, marker=".", markersize=3)
        window = diffusion.estimate(msd, symbol).window
        if window is not None:
            is_inside = (lags >= window[0]) & (lags <= window[1])
            axes.plot(lags[is_inside], curve[1:][is_inside], color=line.get_color(), linewidth=8, alpha=0.3)
    axes.set(xscale="log", yscale="log", xlabel="Lag, ps", ylabel="Mean squared displacement, Å²")

    # Diffusion runs parallel to this line.
    highest = max(curve[-1] for curve in msd.by_element.values())
    axes.plot(lags, 2 * highest * lags / lags[-1], color="0.5", linestyle=":", label="∝ lag")
    _add_legend(axes, entries=len(msd.by_element) + 1, corner="upper left")


def pairs_by_panel(rdf: RadialDistributions) -> list[list[tuple[str, str]]]:
    """Divide the pairs of elements between panels, so that no colour occurs twice in one."""
    pairs = list(rdf.by_pair)
    colours = 10  # in matplotlib's cycle
    return [pairs[start : start + colours] for start in range(0, len(pairs), colours)]


def draw_distributions(axes: Axes, rdf: RadialDistributions, pairs: list[tuple[str, str]]) -> None:
    """Draw g(r) of some pairs. If a bond's peak would dwarf the rest, the axis is logarithmic above 1."""
    axes.axhline(1, color="0.8", linewidth=1)
    for pair in pairs:
        axes.plot(rdf.distances, rdf[pair], label="–".join(pair))
    if max(rdf[pair].max() for pair in pairs) > 10:
        axes.set_yscale("symlog", linthresh=1)
    axes.set(xlabel="Distance, Å", ylabel="g(r)", xlim=(0, None), ylim=(0, None))
    _add_legend(axes, entries=len(pairs), corner="upper right")


def _add_legend(axes: Axes, entries: int, corner: Literal["upper left", "upper right"]) -> None:
    axes.legend(loc=corner, frameon=False, ncols=1 + (entries - 1) // _LEGEND_ROWS)
