"""The radial networks of an eSCN network as tables, which spare a fifth of the work on its edges.

For each ordered pair of elements, a table holds the controls of a B-spline in the distance, on even knots. What is
fitted is the last hidden layer, and the last layer is applied to its controls.
"""

import copy
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import solveh_banded
from torch import Tensor, nn

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.ops.escn.radial import SPLINE_ORDER, spline_basis
from gpcalc.nn.escn.edges import EdgeEncoder

_INTERVALS = (144, 224, 384, 640, 1024)  # the fewest that are accurate enough are taken
_TOLERANCE = 3e-5  # of the slope per Å, relative to the values; float32 rounds it about as much
_MARGIN = 32  # knots beyond each end, over which the fit forgets that it stops there
_CHECKED_SHARE = 0.24  # of an interval: here the slope's error peaks
_STEP = 0.01  # of an interval, for differences


class RadialTable(NamedTuple):
    """An edge's first row is the sum of its sender's, its receiver's and the number of its interval."""

    controls: Tensor  # [rows, outputs]
    intervals_per_angstrom: Tensor  # [1]
    row_of_sender: Tensor  # [atomic number, 1]
    row_of_receiver: Tensor


class _Fit(NamedTuple):
    controls: np.ndarray  # [rows, hidden values]
    error: float  # the largest, as `_TOLERANCE` measures it


def tabulate(encoder: EdgeEncoder, radial: nn.Sequential, elements: Sequence[int], budget: int) -> RadialTable | None:
    """Return None if a table that is accurate enough would take more than `budget` bytes."""
    *layers, last = radial
    assert isinstance(last, nn.Linear)
    hidden = copy.deepcopy(nn.Sequential(*layers)).double()
    pairs = list(itertools.product(elements, elements))
    for intervals in _INTERVALS:
        rows = intervals + SPLINE_ORDER  # rounding may put an edge at the cutoff itself
        if len(pairs) * rows * last.bias.nbytes > budget:
            break
        attempts = (_fit(encoder, hidden, pair, intervals) for pair in pairs)
        fits = list(itertools.takewhile(lambda fit: fit.error <= _TOLERANCE, attempts))
        if len(fits) == len(pairs):
            places = torch.zeros(ATOMIC_NUMBERS, 1)
            places[list(elements), 0] = torch.arange(len(elements)).float()
            return RadialTable(
                controls=torch.cat([last(torch.from_numpy(fit.controls).to(last.weight)) for fit in fits]),
                intervals_per_angstrom=torch.tensor([intervals / encoder.spec.cutoff]),
                row_of_sender=places * len(elements) * rows,
                row_of_receiver=places * rows,
            )
    return None


def _fit(encoder: EdgeEncoder, hidden: nn.Module, pair: tuple[int, int], intervals: int) -> _Fit:
    """Fit the spline that meets the network at every knot."""
    spacing = encoder.spec.cutoff / intervals

    def exact(positions: np.ndarray) -> np.ndarray:
        senders, receivers = (torch.full((len(positions),), number) for number in pair)
        return hidden(encoder.radial_inputs(torch.from_numpy(positions * spacing), senders, receivers)).numpy()

    # At a knot, the spline weighs the control there and the two on each side.
    before = SPLINE_ORDER // 2 - 1
    values = exact(np.arange(-_MARGIN, intervals + _MARGIN))
    bands = np.outer(spline_basis(0.0)[before:-1], np.ones(len(values)))
    controls = solveh_banded(bands, values, lower=True, check_finite=False)
    controls = controls[_MARGIN - before :][: intervals + SPLINE_ORDER]

    def residual(share: float) -> np.ndarray:
        spline = sum(weight * controls[k : k + intervals] for k, weight in enumerate(spline_basis(share)))
        return spline - exact(np.arange(intervals) + share)

    slopes = (residual(_CHECKED_SHARE + _STEP) - residual(_CHECKED_SHARE - _STEP)) / (2 * _STEP * spacing)
    size = np.linalg.norm(values, axis=1).mean()
    return _Fit(controls, error=np.linalg.norm(slopes, axis=1).max() / (size or 1))
