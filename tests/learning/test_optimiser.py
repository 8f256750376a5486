"""The optimiser against torch's."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from gpcalc.learning.optimiser import AVERAGED, Optimiser, schedule


def test_adam_and_the_average():
    rng = np.random.default_rng(0)
    weights = torch.tensor(rng.normal(size=40_000))
    own = Optimiser.starting(weights.numpy().copy())
    average = weights.clone()
    adam = torch.optim.Adam([weights])
    for step in range(1, 11):
        gradient = rng.normal(size=len(weights))
        own = own.after(gradient, learning_rate=0.01, all_steps=200)
        weights.grad = torch.tensor(gradient)
        adam.param_groups[0]["lr"] = 0.01 * schedule(step, 200)
        adam.step()
        average.lerp_(weights, 1 / (AVERAGED * 200))
    assert_allclose(own.weights, weights, rtol=0, atol=1e-12)
    assert_allclose(own.average, average, rtol=0, atol=1e-12)


def test_the_schedule_rises_and_then_falls_to_nearly_nothing():
    shares = [schedule(step, 1000) for step in range(1, 1001)]
    assert np.argmax(shares) == 29 and max(shares) == pytest.approx(1, abs=0.01)
    assert 0 < shares[-1] < 1e-5 and schedule(1, 1) == 1 / 30
