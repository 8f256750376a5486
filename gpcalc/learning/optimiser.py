"""Adam (Kingma and Ba, arXiv 1412.6980) on a flat array, with a schedule and a moving average of the weights."""

import math
from typing import NamedTuple

import numpy as np

_MEAN_DECAY = 0.9
_SQUARE_DECAY = 0.999
_LEAST_SIZE = 1e-8  # of a gradient
_AT_ONCE = 1 << 15  # weights; their intermediate arrays then stay in the cache
_WARM_UP = 0.03  # of all steps
_SHORTEST_WARM_UP = 30  # steps; Adam's first ones move every weight by the whole rate
AVERAGED = 0.03  # of all steps: the time constant of the average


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
        # Both means start at zero, which these factors make up for.
        rate = learning_rate * schedule(step, all_steps) / (1 - _MEAN_DECAY**step)
        square_factor = 1 / (1 - _SQUARE_DECAY**step)
        averaged_share = min(1 / (AVERAGED * all_steps), 1)

        new = Optimiser(step, *np.empty((4, len(gradient)), self.weights.dtype))
        for start in range(0, len(gradient), _AT_ONCE):
            part = slice(start, start + _AT_ONCE)
            new.mean_gradient[part] = _towards(self.mean_gradient[part], gradient[part], 1 - _MEAN_DECAY)
            new.mean_square[part] = _towards(self.mean_square[part], np.square(gradient[part]), 1 - _SQUARE_DECAY)
            sizes = np.sqrt(square_factor * new.mean_square[part]) + _LEAST_SIZE
            new.weights[part] = self.weights[part] - rate * new.mean_gradient[part] / sizes
            new.average[part] = _towards(self.average[part], new.weights[part], averaged_share)
        return new


def schedule(step: int, all_steps: int) -> float:
    """Return the share of the learning rate for a step, counted from one: it rises briefly, and falls as a cosine."""
    warm_up = min(step / max(_WARM_UP * all_steps, _SHORTEST_WARM_UP), 1)
    return warm_up * (1 + math.cos(math.pi * (step - 1) / all_steps)) / 2


def _towards(values: np.ndarray, target: np.ndarray, share: float) -> np.ndarray:
    moved = values + share * (target - values)
    # Weights that get no gradient would leave denormal numbers here, which are a hundred times slower.
    return moved * (abs(moved) > 1e-30)
