"""SOAP (Vyas et al., arXiv 2409.11321): Adam in the eigenvectors of each matrix's gradients.

A network that starts from random weights learns several times faster with it than with Adam. Its work grows with the
cube of a matrix's side, which is nothing for a student's.
"""

import math
from collections.abc import Sequence

import numpy as np

_MEAN_DECAY = 0.95
_SQUARE_DECAY = 0.99
_STEPS_PER_BASIS = 10
_LEAST_SIZE = 1e-10  # of a gradient
_LENGTH_DECAY = 0.95
_MOST_GROWTH = 3  # a gradient counts towards the usual length as at most this many times that


class Soap:
    """Turns the gradients of a flat array of weights into directions. An array of three axes counts as one matrix."""

    def __init__(self, shapes: Sequence[tuple[int, ...]]) -> None:
        self.steps = 0
        self._usual_length = 0.0  # of a gradient
        self._matrices = [_Matrix(math.prod(shape[:-1]), shape[-1]) for shape in shapes]
        self._ends = np.cumsum([math.prod(shape) for shape in shapes])[:-1]

    def direction(self, gradient: np.ndarray) -> np.ndarray:
        """Return what the weights should lose, for a learning rate of one. The first step only finds the bases."""
        parts = zip(self._matrices, np.split(self._shortened(gradient), self._ends), strict=True)
        directions = [matrix.direction(part, self.steps) for matrix, part in parts]
        self.steps += 1
        return np.concatenate(directions, axis=None)

    def _shortened(self, gradient: np.ndarray) -> np.ndarray:
        """Cut a gradient to the usual length. One wild frame would otherwise fill the means for hundreds of steps."""
        length = float(np.linalg.norm(gradient))
        usual = self._usual_length or length
        self._usual_length = usual + (1 - _LENGTH_DECAY) * (min(length, _MOST_GROWTH * usual) - usual)
        return gradient * (usual / length) if length > usual else gradient


class _Matrix:
    def __init__(self, rows: int, columns: int) -> None:
        self._mean = np.zeros((rows, columns))
        self._square = np.zeros((rows, columns))  # in the eigenvectors
        self._products = [np.zeros((rows, rows)), np.zeros((columns, columns))]  # of the gradient with itself
        self._bases = [np.eye(rows), np.eye(columns)]

    def direction(self, flat_gradient: np.ndarray, step: int) -> np.ndarray:
        gradient = flat_gradient.reshape(self._mean.shape).astype(float)
        direction = np.zeros_like(gradient)
        if step:
            left, right = self._bases
            self._mean += (1 - _MEAN_DECAY) * (gradient - self._mean)
            self._square += (1 - _SQUARE_DECAY) * (np.square(left.T @ gradient @ right) - self._square)
            # Both means start at zero, which the two divisors make up for.
            sizes = np.sqrt(self._square / (1 - _SQUARE_DECAY**step)) + _LEAST_SIZE
            direction = left @ (left.T @ self._mean @ right / sizes) @ right.T / (1 - _MEAN_DECAY**step)

        for product, latest in zip(self._products, (gradient @ gradient.T, gradient.T @ gradient), strict=True):
            product += (1 - _SQUARE_DECAY) * (latest - product)
        if step == 0:
            self._bases = [np.linalg.eigh(product)[1][:, ::-1] for product in self._products]
        elif step % _STEPS_PER_BASIS == 0:
            self._turn_bases()
        return direction

    def _turn_bases(self) -> None:
        """Make one step of the power method, which keeps each vector beside its mean square."""
        for axis, (product, basis) in enumerate(zip(self._products, self._bases, strict=True)):
            turned = product @ basis
            order = np.argsort(-(basis * turned).sum(axis=0))
            self._square = self._square.take(order, axis)
            self._bases[axis], _ = np.linalg.qr(turned[:, order])
