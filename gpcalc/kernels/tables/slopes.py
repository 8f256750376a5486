"""A slope from a spline's rows that is closer to the function's than the spline's own derivative is.

A cubic's own slope has an error that repeats in every interval. Among random distances it averages out, but in a
perfect crystal all edges of a shell share it, and it adds up in the stress. One more row, the one before those that
give the value, tells the fourth derivative, and so removes nine tenths of that error. Only the reverse pass pays.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from gpcalc.kernels.tables.spline import Spline, samples

_ROUNDING = 3e-8  # of a control in float32; larger weights would gain less than they amplify it
_STEP = 0.002  # of an interval, for differences


def uses_earlier_row(dtype: str) -> bool:
    """In float64 the spline is close enough, and its slope stays the exact derivative of its value."""
    return dtype == "float32"


def slope_rows(order: int, dtype: str) -> range:
    """Those that a slope is made of, counted from the interval's first."""
    return range(-1 if uses_earlier_row(dtype) else 0, order)


def with_corrected_slopes(spline: Spline, function: Callable[[np.ndarray], np.ndarray]) -> Spline:
    """In each interval, the weights of the rows that come closest to the slope of `function`."""
    intervals, order = len(spline.basis), spline.basis.shape[1]
    shares = (np.polynomial.legendre.leggauss(order + 1)[0] + 1) / 2
    before, after = (samples(spline.edges, shares + shift) for shift in (-_STEP, _STEP))
    rise = function(after) - function(before) - (spline.design(after) - spline.design(before)) @ spline.controls
    missing = (rise / (after - before)[:, None]).reshape(intervals, len(shares), -1)

    # Steps from the interval's first row, since a constant has no slope. The first interval has no earlier row:
    # that step is zero, and so gets no weight.
    rows = np.maximum(spline.first_rows[:, None] + [-1, *range(1, order)], 0)
    first = spline.controls[spline.first_rows]
    steps = spline.controls[rows] - first[:, None]  # [interval, k, output]
    noise = _ROUNDING**2 * (np.square(first).sum(axis=1) + np.square(steps).sum(axis=(1, 2))) + 1e-200
    gram = steps @ steps.transpose(0, 2, 1) + noise[:, None, None] * np.eye(order)
    weights = np.linalg.solve(gram, steps @ missing.transpose(0, 2, 1)).transpose(0, 2, 1)  # [interval, share, k]

    # A polynomial in the share of the interval goes through them. In the last it ends at zero, as the force must.
    powers = np.vander(shares, order, increasing=True)
    polynomials = np.linalg.pinv(powers) @ weights
    polynomials[-1, 1:] = np.linalg.pinv(powers[:, 1:] - 1) @ weights[-1]
    polynomials[-1, 0] = -polynomials[-1, 1:].sum(axis=0)
    per_angstrom = np.vander(1 / np.diff(spline.edges), order, increasing=True)
    by_step = polynomials * per_angstrom[:, :, None]
    return replace(spline, correction=np.insert(by_step, 1, -by_step.sum(axis=2), axis=2))
