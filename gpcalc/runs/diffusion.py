"""Diffusion coefficients from mean squared displacements, by Einstein's relation MSD = 6 D t + constant.

The curve is looked at on a ladder of lags, each twice the one before, that ends at a quarter of the run. A window
spans three rungs of it. D is the slope across the earliest window in which the motion is diffusive, because short
lags have the most samples. Its error comes from the scatter between separate groups of the element's atoms.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from gpcalc.dynamics.statistics import MeanSquaredDisplacements
from gpcalc.motion.recipe import PICOSECOND

_CM2_PER_S = 1e-4  # in one Å²/ps

# A liquid's atoms are carried along together, which no scatter between them shows. Separate runs of a dense liquid of
# soft spheres differ by up to this much more than their groups suggest.
COLLECTIVE_ALLOWANCE = 1.4

_LONGEST_LAG = 1 / 4  # of the run; a longer one has too few origins
_LEAST_SAMPLES = 17  # for one window, from a lag of one sample to a lag of four
_LEAST_MSD = 2.5**2  # Å² at a window's end. Atoms that have not passed a neighbour may yet meet the wall of a cage.
_EXPONENT_TOLERANCE = 0.1  # in a window the curve grows as the lag to the power 1, within this
_LEAST_ATOMS = 8
_LEAST_BLOCKS = 4
_ATOMS_PER_BLOCK = 8
_CONFIDENCE = 0.95
_CHANCE = 1e-3  # what is less likely than this is taken for real
_CHANCE_NEARBY = 0.02  # the same for a bend near a window, where a false alarm costs only a later window
_MOST_BEND = 0.03  # a real change of the slope up to this share goes into the error, if there is no later window
_MOST_ERROR = 0.5  # as a share of the coefficient


class Diffusion(NamedTuple):
    """What a run says about one element's diffusion. Either `reason` is None, or the other three are."""

    coefficient: float | None = None  # cm²/s
    error: float | None = None  # cm²/s: half the width of the 95% confidence interval
    window: tuple[float, float] | None = None  # ps: the lags between which the slope was taken
    reason: str | None = None  # why there is no coefficient

    def __str__(self) -> str:
        if self.coefficient is None or self.error is None or self.window is None:
            return f"no coefficient: {self.reason}"
        exponent = int(np.floor(np.log10(self.coefficient)))
        unit = 10.0**exponent
        decimals = min(max(1 - int(np.floor(np.log10(self.error / unit))), 1), 6)  # two digits of the error
        value = f"({self.coefficient / unit:.{decimals}f} ± {self.error / unit:.{decimals}f})e{exponent} cm²/s"
        return f"D = {value}, from lags of {self.window[0]:.3g} to {self.window[1]:.3g} ps"


class _Ladder:
    """One element's curves on the ladder of lags."""

    def __init__(self, msd: MeanSquaredDisplacements, symbol: str) -> None:
        times = msd.times / PICOSECOND
        longest = _LONGEST_LAG * (msd.origin_counts[0] - 1)  # in samples
        rungs = int(np.log2(longest)) + 1
        self.lags = longest * times[1] / 2.0 ** np.arange(rungs)[::-1]  # [rungs], ps
        self.sizes = msd.group_sizes[symbol]
        self.curves = np.array([np.interp(self.lags, times, curve) for curve in msd.by_group[symbol]])  # Å²
        self.mean = np.average(self.curves, axis=0, weights=self.sizes)
        self.last_origins = np.interp(self.lags[-1], times[1:], msd.origin_counts[1:])

    def exponent(self, first: int, last: int) -> float:
        """Return the power of the lag as which the mean curve grows between two rungs."""
        if not (self.mean[first] > 0 and self.mean[last] > 0):
            return 0.0
        return float(np.log(self.mean[last] / self.mean[first]) / np.log(self.lags[last] / self.lags[first]))

    def coefficients(self, first: int, last: int) -> np.ndarray:
        """Return each group's slope between two rungs, as a diffusion coefficient in Å²/ps."""
        return (self.curves[:, last] - self.curves[:, first]) / (6 * (self.lags[last] - self.lags[first]))


def _mean_and_error(values: np.ndarray, sizes: np.ndarray, confidence: float) -> tuple[float, float]:
    """Return the mean of one value for each group, and half the width of Student's interval around it."""
    freedom = len(values) - 1
    mean = np.average(values, weights=sizes)
    standard_error = np.sqrt(np.average((values - mean) ** 2, weights=sizes) / freedom)
    return float(mean), float(special.stdtrit(freedom, (1 + confidence) / 2) * standard_error)


def _error_of_blocks(values: np.ndarray, sizes: np.ndarray) -> float:
    """Return the error with small groups joined to their neighbours, since one molecule may span several of them."""
    count = int(np.clip(sizes.sum() // _ATOMS_PER_BLOCK, _LEAST_BLOCKS, len(sizes)))
    blocks = np.arange(len(sizes)) * count // len(sizes)  # the block of each group
    block_sizes = np.bincount(blocks, weights=sizes)
    block_values = np.bincount(blocks, weights=sizes * values) / block_sizes
    return _mean_and_error(block_values, block_sizes, _CONFIDENCE)[1]


def estimate(msd: MeanSquaredDisplacements, symbol: str) -> Diffusion:
    """Return an element's diffusion coefficient with its error, or the reason why the curves give none."""
    samples = msd.origin_counts[0]
    if samples < _LEAST_SAMPLES:
        return Diffusion(reason=f"the run is too short: it has {samples} of the {_LEAST_SAMPLES} samples that it takes")
    ladder = _Ladder(msd, symbol)
    rungs = len(ladder.lags)
    atoms = ladder.sizes.sum()
    if atoms < _LEAST_ATOMS:
        return Diffusion(reason=f"too few samples: it takes {_LEAST_ATOMS} atoms that can move, not {atoms}")
    if ladder.mean[-1] >= _LEAST_MSD and _move_together(ladder):
        return Diffusion(reason="too few samples: its atoms move as one body")

    for first in range(rungs - 2):
        if not _is_diffusive(ladder, first):
            continue
        last = first + 2
        by_group = ladder.coefficients(first, last)
        coefficient, error = _mean_and_error(by_group, ladder.sizes, _CONFIDENCE)
        error = COLLECTIVE_ALLOWANCE * max(error, _error_of_blocks(by_group, ladder.sizes))
        bend = _bend(ladder, first)
        if bend > 0 and (last < rungs - 1 or bend > _MOST_BEND * coefficient):
            continue
        if error + bend > _MOST_ERROR * coefficient:
            return Diffusion(reason="the run is too short: with so few samples, the error is over half the value")
        window = (float(ladder.lags[first]), float(ladder.lags[last]))
        return Diffusion(coefficient * _CM2_PER_S, (error + bend) * _CM2_PER_S, window)
    return Diffusion(reason=_why_not_diffusive(ladder))


def _is_diffusive(ladder: _Ladder, first: int) -> bool:
    """Whether the curve is in proportion to the lag on both halves of a window, and the atoms get far enough."""
    exponents = [ladder.exponent(rung, rung + 1) for rung in (first, first + 1)]
    is_straight = all(abs(exponent - 1) <= _EXPONENT_TOLERANCE for exponent in exponents)
    return is_straight and ladder.mean[first + 2] >= _LEAST_MSD


def _bend(ladder: _Ladder, first: int) -> float:
    """Return the most by which a slope in or after a window differs from the window's, or 0 if chance explains all."""
    in_window = ladder.coefficients(first, first + 2)
    largest = 0.0
    for rung in range(first, len(ladder.lags) - 1):
        chance = _CHANCE_NEARBY if rung <= first + 3 else _CHANCE
        difference, noise = _mean_and_error(ladder.coefficients(rung, rung + 1) - in_window, ladder.sizes, 1 - chance)
        if abs(difference) > noise:
            largest = max(largest, abs(difference))
    return largest


def _move_together(ladder: _Ladder) -> bool:
    """Whether the groups agree far better than independent atoms could, as those of a single molecule do.

    The square of one random step in three dimensions has a variance of 2/3 of its squared mean. The steps from
    different origins overlap, which only adds to the scatter.
    """
    deviations = ladder.curves[:, -1] / ladder.mean[-1] - 1
    least_variances = 2 / 3 / (ladder.sizes * ladder.last_origins)
    chi_squared = np.sum(deviations**2 / least_variances)
    return bool(special.chdtr(len(deviations) - 1, chi_squared) < _CHANCE)


def _why_not_diffusive(ladder: _Ladder) -> str:
    """Describe the motion in the last window."""
    exponent = ladder.exponent(-3, -1)
    growth = f"the MSD grows as t^{exponent:.2f} and is {ladder.mean[-1]:.3g} Å² at {ladder.lags[-1]:.3g} ps"
    excess, noise = _mean_and_error(ladder.curves[:, -1] - 4 * ladder.curves[:, -3], ladder.sizes, _CONFIDENCE)
    if abs(exponent - 1) > _EXPONENT_TOLERANCE and abs(excess) < noise:
        return f"the run is too short: it has too few samples to tell whether the motion is diffusive ({growth})"
    if exponent > 1 + _EXPONENT_TOLERANCE:
        return f"the run is too short: the motion is not yet diffusive, but still partly ballistic ({growth})"
    if exponent < 1 - _EXPONENT_TOLERANCE:
        return f"the run is too short, or this is a solid: the atoms are still caged ({growth})"
    if ladder.mean[-1] < _LEAST_MSD:
        return f"the run is too short: the atoms have not yet passed their neighbours ({growth})"
    return f"the run is too short: the slope has not settled ({growth})"
