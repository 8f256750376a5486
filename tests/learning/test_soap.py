"""SOAP finds the axes of a problem, where Adam needs them to be those of the weights."""

import numpy as np
from scipy.stats import ortho_group

from gpcalc.learning.optimiser import Optimiser, schedule
from gpcalc.learning.soap import Soap


def test_it_solves_a_turned_and_badly_scaled_problem_that_adam_does_not():
    rng = np.random.default_rng(0)
    left, right = (np.geomspace(1, 30, size)[:, None] * ortho_group.rvs(size, random_state=size) for size in (6, 8))
    target = rng.normal(size=(6, 8))

    def gradient(weights):
        errors = left @ (weights.reshape(6, 8) - target) @ right.T
        return (left.T @ (errors * rng.uniform(0, 2, errors.shape)) @ right).ravel()

    soap, weights, adam = Soap([(2, 3, 8)]), np.zeros(48), Optimiser.starting(np.zeros(48))
    for step in range(1, 601):
        weights = weights - 0.1 * schedule(step, 600) * soap.direction(gradient(weights))
        adam = adam.after(gradient(adam.weights), 0.1, 600)
    assert abs(weights - target.ravel()).max() < 1e-3 < 0.1 < abs(adam.weights - target.ravel()).max()


def test_one_wild_gradient_does_not_hold_it_up():
    rng = np.random.default_rng(0)
    target = rng.normal(size=48)
    soap, weights = Soap([(6, 8)]), np.zeros(48)
    for step in range(1, 601):
        gradient = 1e6 * rng.normal(size=48) if step == 20 else weights - target
        weights = weights - 0.1 * schedule(step, 600) * soap.direction(gradient)
    assert abs(weights - target).max() < 1e-3
