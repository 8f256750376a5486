"""L-BFGS in the compact form of Byrd, Nocedal and Schnabel, doi:10.1007/BF01582063.

It equals the usual two loops over the remembered steps, but takes a few matrix products in their place.
"""

import numpy as np

_REMEMBERED_STEPS = 30  # at 48 bytes per atom each


class InverseHessian:
    """An estimate from the last steps, and from how the gradient changed over each.

    Attributes:
        softness: The inverse of the curvature that is assumed in directions of which the steps say nothing.
    """

    def __init__(self, size: int, softness: float) -> None:
        self.softness = softness
        self._steps = np.empty((0, size))
        self._changes = np.empty((0, size))
        self._products = np.empty(0)  # of each step and its change
        self._inverse_triangle = np.empty((0, 0))  # the inverse of the upper triangle of steps @ changes.T

    def learn(self, step: np.ndarray, change: np.ndarray) -> bool:
        """Take in a step, unless the energy curved downwards along it. Say whether it was taken in."""
        product = float(step @ change)
        if not product > 0:
            return False
        kept = slice(1 - _REMEMBERED_STEPS, None)
        steps = self._steps[kept]
        old_triangle = self._inverse_triangle[kept, kept]
        triangle = np.zeros((len(steps) + 1, len(steps) + 1))
        triangle[:-1, :-1] = old_triangle
        triangle[:-1, -1] = old_triangle @ (steps @ change) / -product
        triangle[-1, -1] = 1 / product

        self._inverse_triangle = triangle
        self._steps = np.concatenate([steps, step[None]])
        self._changes = np.concatenate([self._changes[kept], change[None]])
        self._products = np.concatenate([self._products[kept], [product]])
        self.softness = product / float(change @ change)
        return True

    def times(self, gradient: np.ndarray) -> np.ndarray:
        """Return the estimate times a gradient."""
        weights = self._inverse_triangle @ (self._steps @ gradient)
        rest = self.softness * (gradient - weights @ self._changes)
        corrections = (self._products * weights - self._changes @ rest) @ self._inverse_triangle
        return rest + corrections @ self._steps
