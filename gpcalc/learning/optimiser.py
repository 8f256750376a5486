"""Adam (Kingma and Ba, arXiv 1412.6980) on a flat array, with a schedule and a moving average of the weights."""

import math
from typing import NamedTuple

import numpy as np

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.999
_LEAST_SIZE = 1e-8  # of a gradient
_WARM_UP = 0.03  # of all steps
_AVERAGED = 0.03  # of all steps: the time constant of the average


class Optimiser(NamedTuple):
    """The state between two steps. Its arrays are never changed."""

    step: int
    weights: np.ndarray
    average: np.ndarray  # of the weights; it is what is validated and kept
    mean_gradient: np.ndarray
    mean_square: np.ndarray

    @classmethod
    def starting(cls, weights: np.ndarray) -> "Optimiser":
        return cls(0, weights, weights, np.zeros_like(weights), np.zeros_like(weights))

    def after(self, gradient: np.ndarray, learning_rate: float, all_steps: int) -> "Optimiser":
        """Return the state one step later."""
        step = self.step + 1
        mean_gradient = _towards(self.mean_gradient, gradient, 1 - _MEAN_DECAY)
        mean_square = _towards(self.mean_square, np.square(gradient), 1 - _SQUARE_DECAY)

        # Both means start at zero, which these factors make up for.
        rate = learning_rate * schedule(step, all_steps) / (1 - _MEAN_DECAY**step)
        sizes = np.sqrt(mean_square / (1 - _SQUARE_DECAY**step)) + _LEAST_SIZE
        weights = self.weights - rate * mean_gradient / sizes
        average = _towards(self.average, weights, min(1 / (_AVERAGED * all_steps), 1))
        return Optimiser(step, weights, average, mean_gradient, mean_square)


def schedule(step: int, all_steps: int) -> float:
    """Return the share of the learning rate for a step, counted from one: it rises briefly, and falls as a cosine."""
    warm_up = min(step / (_WARM_UP * all_steps), 1)
    return warm_up * (1 + math.cos(math.pi * (step - 1) / all_steps)) / 2


def _towards(values: np.ndarray, target: np.ndarray, share: float) -> np.ndarray:
    moved = target - values
    moved *= share
    moved += values
    # Weights that get no gradient would leave denormal numbers here, which are a hundred times slower.
    moved[abs(moved) < 1e-30] = 0
    return moved
