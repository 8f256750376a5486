"""The panels that show a run's mean squared displacements, radial distribution functions and conductivity."""

from typing import Literal

from matplotlib.axes import Axes

from gpcalc.dynamics.statistics import MeanSquaredDisplacements, RadialDistributions
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.runs import diffusion
from gpcalc.runs.conductivity import Conductivity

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


def draw_conductivity(axes: Axes, result: Conductivity) -> None:
    """Draw the running integral with its band, and the window that has given the value."""
    # Far beyond the plateau there is only growing noise, which would flatten the rest.
    end = result.lags[-1] if result.window is None else min(3 * result.window[1], result.lags[-1])
    is_shown = result.lags <= end
    lags, running, band = (values[is_shown] for values in (result.lags, result.running, result.band))
    axes.fill_between(lags, running - band, running + band, alpha=0.25, linewidth=0, label="95% confidence")
    axes.plot(lags, running, label="Running integral")
    if result.window is not None and result.value is not None:
        label = f"{result.value:.3g} ± {result.error:.2g} W/(m K)"
        axes.plot(result.window, [result.value] * 2, color="black", linewidth=2, label=label)
    axes.set(xlabel="Lag, ps", ylabel="Thermal conductivity, W/(m K)", xlim=(0, end))
    axes.legend(loc="lower right", frameon=False)
