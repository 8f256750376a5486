"""UMA's radial tables against the network that they stand for, read through SciPy's B-splines."""

import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline

from gpcalc.backends.escn_tables import tabulate
from gpcalc.catalogue.source import resolve_model
from gpcalc.kernels.ops.escn.radial import SPLINE_ORDER, spline_basis
from gpcalc.models.load import load_model

AMPLE = 2**30  # bytes


@pytest.fixture
def encoder_and_radial(uma_models):
    stack = load_model(resolve_model(uma_models / "uma-1.2.pt"), torch.float64, "omat").stack()
    return stack.encoder, next(stack.blocks).messages.radial


def spline_of(controls):
    """In units of an interval."""
    return BSpline(np.arange(len(controls) + SPLINE_ORDER) - (SPLINE_ORDER - 1), controls, k=SPLINE_ORDER - 1)


def test_the_basis():
    shares = np.linspace(0, 1, 7)
    np.testing.assert_allclose(np.transpose(spline_basis(shares)), spline_of(np.eye(SPLINE_ORDER))(shares), atol=1e-15)


def test_a_rougher_network_gets_more_rows_and_the_same_accuracy(encoder_and_radial):
    encoder, radial = encoder_and_radial
    distances = torch.linspace(0, encoder.spec.cutoff, 1001, dtype=torch.float64)

    def network(distances):
        return radial(encoder.radial_inputs(distances, torch.full((1001,), 8), torch.full((1001,), 1)))

    sizes = []
    for gain in (0.1, 10):
        radial[1].weight *= gain
        table = tabulate(encoder, radial, [1, 6, 8], AMPLE)
        sizes.append(len(table.controls))
        spline = spline_of(table.controls[int(table.row_of_sender[8] + table.row_of_receiver[1]) :].numpy())
        density = float(table.intervals_per_angstrom)
        values = network(distances)
        slopes = (network(distances + 1e-6) - network(distances - 1e-6)) / 2e-6
        size = float(values.norm(dim=1).mean())
        positions = distances.numpy() * density
        assert np.linalg.norm(spline(positions) - values.numpy(), axis=1).max() < 1e-6 * size
        assert np.linalg.norm(spline(positions, nu=1) * density - slopes.numpy(), axis=1).max() < 1e-4 * size
    assert sizes[1] > sizes[0]


def test_there_is_none_beyond_the_budget_or_for_a_network_that_is_too_rough(encoder_and_radial):
    encoder, radial = encoder_and_radial
    needed = tabulate(encoder, radial, [1, 8], AMPLE).controls.nbytes
    assert tabulate(encoder, radial, [1, 8], budget=needed) is not None
    assert tabulate(encoder, radial, [1, 8], budget=needed - 1) is None
    radial[1].weight *= 1000
    assert tabulate(encoder, radial, [1, 8], AMPLE) is None
