"""Tabulate a function of distance as a B-spline, with knots placed by measured error.

A B-spline stores one row per knot where a piecewise polynomial stores `order` rows, which keeps a
layer's table in the L2 cache.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.linalg import solveh_banded
from scipy.sparse import csr_array

from gpcalc.errors import ModelError

_MAX_INTERVALS = 2000


class TooRough(ModelError):
    """No spline of the chosen order and a bearable size meets the tolerance."""


@dataclass(frozen=True)
class Spline:
    """f(r) = Σ_k basis_k(r) · controls[first_rows[i] + k] for r in interval i."""

    edges: np.ndarray  # [intervals + 1], Å
    first_rows: np.ndarray  # [intervals]
    basis: np.ndarray  # [intervals, power of (r - edges[i]), k]
    controls: np.ndarray  # [rows, outputs]
    correction: np.ndarray | float = 0.0  # of `wide_slope_basis`

    @property
    def slope_basis(self) -> np.ndarray:
        powers = np.arange(self.basis.shape[1])[:, None]
        return np.roll(self.basis * powers, -1, axis=1)

    @property
    def wide_slope_basis(self) -> np.ndarray:
        """What kernels use: `slope_basis` with a first column for the row before, and corrected."""
        return np.pad(self.slope_basis, [(0, 0), (0, 0), (1, 0)]) + self.correction

    def design(self, radii: np.ndarray, slope: bool = False) -> csr_array:
        """The matrix that takes controls to values, or slopes, at `radii`."""
        order = self.basis.shape[1]
        interval = np.clip(np.searchsorted(self.edges, radii, side="right") - 1, 0, len(self.basis) - 1)
        powers = np.vander(radii - self.edges[interval], order, increasing=True)
        weights = np.einsum("np,npk->nk", powers, (self.slope_basis if slope else self.basis)[interval])
        columns, starts = self.first_rows[interval, None] + np.arange(order), np.arange(len(radii) + 1) * order
        return csr_array((weights.ravel(), columns.ravel(), starts), shape=(len(radii), self.first_rows[-1] + order))


def _empty_spline(edges: np.ndarray, kinks: Sequence[float], order: int) -> Spline:
    repeats = np.where(np.isin(edges, kinks), order - 2, 1)  # only value and slope continue across a kink
    repeats[[0, -1]] = order
    knots = np.repeat(edges, repeats)
    last = np.cumsum(repeats)[:-1] - 1  # the last knot at each interval's left edge

    # Cox-de Boor recursion, on polynomials in r - left edge.
    basis = np.ones((1, 1, len(last)))  # [power, k, interval]
    for degree in range(1, order):
        stops = last + 1 + np.arange(degree)[:, None]
        start, stop = knots[stops - degree], knots[stops]
        part, basis = basis / (stop - start), np.zeros((degree + 1, degree + 1, len(last)))
        basis[:-1, 1:] += (edges[:-1] - start) * part
        basis[1:, 1:] += part
        basis[:-1, :-1] += (stop - edges[:-1]) * part
        basis[1:, :-1] -= part
    basis = np.ascontiguousarray(basis.transpose(2, 0, 1))
    return Spline(edges, last - order + 1, basis, np.empty((0, 0)))


def samples(edges: np.ndarray, fractions: np.ndarray) -> np.ndarray:
    return (edges[:-1, None] + np.diff(edges)[:, None] * fractions).ravel()


def tabulate(
    function: Callable[[np.ndarray], np.ndarray],
    cutoff: float,
    kinks: Sequence[float],
    order: int,
    tolerance: Callable[[np.ndarray], np.ndarray],
) -> Spline:
    """Fit `function` ([n] → [n, outputs], zero at the cutoff) on (0, cutoff].

    `tolerance`, a function of distance, bounds the slope's error per Å, as a root mean square over the outputs,
    relative to the function's size. `kinks` are radii where the second derivative jumps.
    """
    edges = np.union1d(np.linspace(0, cutoff, 26), kinks)
    edges = edges[np.isin(edges, kinks) | (abs(edges[:, None] - [*kinks, -1]).min(axis=1) > cutoff / 100)]
    fit_at = (np.polynomial.legendre.leggauss(order)[0] + 1) / 2
    check_at, step = np.array([0.02, 0.23, 0.77, 0.98]), 0.01  # shares of an interval

    while len(edges) <= _MAX_INTERVALS:
        spline = _empty_spline(edges, kinks, order)
        radii = samples(edges, fit_at)
        values = function(radii)
        if not np.isfinite(values).all():
            raise ModelError("the model's radial functions are not finite: its weights are damaged")
        controls = _least_squares(spline.design(radii), values, order)

        sizes = _norms(values).reshape(-1, order).max(axis=1)
        typical = sizes[edges[1:] > cutoff / 3].max() + 1e-30
        # The residual is small, so its differences can take a wide step. A narrow one would amplify rounding, which
        # differs between CPUs and thread counts, and move the knots.
        before, after = (samples(edges, check_at + shift) for shift in (-step, step))
        rise = (spline.design(after) - spline.design(before)) @ controls - (function(after) - function(before))
        errors = (_norms(rise) / (after - before)).reshape(len(sizes), -1).max(axis=1)
        excess = errors / (tolerance(edges[1:]) * np.maximum(sizes, typical))
        if excess.max() <= 1:
            return Spline(edges, spline.first_rows, spline.basis, controls)
        edges = _refine(edges, kinks, np.clip((excess / 0.6) ** (1 / (order - 1)), 0.9, 4))
    raise TooRough('the model\'s radial functions are too rough to tabulate; use kernels="plain"')


def _least_squares(design: csr_array, values: np.ndarray, order: int) -> np.ndarray:
    """The last two controls stay zero, so that energy and force vanish exactly at the cutoff."""
    gram, controls = design.T @ design, np.zeros((design.shape[1], values.shape[1]))
    bands = np.zeros((order, len(controls)))
    for offset, band in enumerate(bands):
        band[: len(band) - offset] = gram.diagonal(offset)
    controls[:-2] = solveh_banded(bands[:, :-2], (design.T @ values)[:-2], lower=True, check_finite=False)
    return controls


def _norms(rows: np.ndarray) -> np.ndarray:
    return np.sqrt(np.einsum("ij,ij->i", rows, rows))


def _refine(edges: np.ndarray, kinks: Sequence[float], pieces: np.ndarray) -> np.ndarray:
    """New edges, with about `pieces[i]` intervals where interval i was. Kinks stay edges."""
    padded = np.pad(pieces, 1, mode="edge")
    count = np.concatenate([[0], np.cumsum(np.maximum(pieces, (padded[:-2] + padded[2:]) / 2))])
    fixed = np.array([0, *sorted(kinks), edges[-1]])
    marks = np.interp(fixed, edges, count)
    inner = [
        np.interp(np.linspace(start, stop, math.ceil(stop - start) + 1)[1:-1], count, edges)
        for start, stop in itertools.pairwise(marks)
    ]
    return np.union1d(np.concatenate(inner), fixed)
