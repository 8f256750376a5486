"""All that a convolution derives from an edge's vector, and the chain rule back to that vector, for both printers.

The convolution depends on the vector through its length and through the spherical harmonics of its direction.
Harmonics are numbered degree after degree, so those of degree l are l² up to (l + 1)². Harmonic 0 is a constant, and
in lists of gradients the length takes its place.
"""

import math
from collections.abc import Iterable
from functools import cache

import numpy as np

from gpcalc.kernels.expression import ONE, Expr, Polynomial, apply, factorise, gradient, symbol, total
from gpcalc.kernels.irreps import harmonic_step

VECTOR = [symbol("vector", axis) for axis in range(3)]  # from the receiver to the sender
LENGTH = 0  # the index that stands for the edge's length


def harmonic(index: int) -> Expr:
    """The symbol for a harmonic that has been computed beforehand."""
    return symbol("harmonic", index)


def grad_geometry(index: int) -> Expr:
    """The symbol for the gradient of the energy with respect to a harmonic, or to the `LENGTH`."""
    return symbol("grad geometry", index)


def harmonic_count(max_degree: int) -> int:
    return (max_degree + 1) ** 2


def harmonic_indices(degree: int) -> range:
    """The indices of one degree's harmonics. Degree 0 is a constant, and has none."""
    return range(max(degree**2, 1), harmonic_count(degree))


def _direction() -> list[Expr]:
    return [component * inverse_length() for component in VECTOR]


def harmonics(max_degree: int) -> list[Expr]:
    """The real spherical harmonics as expressions in `VECTOR`. Each degree is the one before times the direction."""
    direction = _direction()
    previous = [ONE]
    result = [ONE]
    for degree in range(1, max_degree + 1):
        step = harmonic_step(degree)
        current = []
        for c in range(2 * degree + 1):
            nonzero = np.argwhere(step[:, :, c]).tolist()
            current.append(total(float(step[a, b, c]) * (previous[a] * direction[b]) for a, b in nonzero))
        result += current
        previous = current
    return result


def inverse_length() -> Expr:
    return apply("rsqrt", total(component * component for component in VECTOR))


@cache
def jacobian(max_degree: int) -> list[list[Expr]]:
    """[index][axis]: the derivative of the length, and then of each harmonic, with respect to the vector."""
    return [_direction(), *(gradient(node, VECTOR) for node in harmonics(max_degree)[1:])]


def chain_rule(max_degree: int, index: int) -> list[Expr]:
    """What `grad_geometry(index)` adds to each component of the vector's gradient.

    A printer computes the `jacobian` beforehand, once for each edge, and supplies its entries as inputs.
    """
    return [grad_geometry(index) * derivative for derivative in jacobian(max_degree)[index]]


def direction_from_harmonics() -> list[Expr]:
    """The harmonics of degree 1 are the direction's components, times √3."""
    return [harmonic(index) * 3**-0.5 for index in harmonic_indices(1)]


def free_gradient(indices: Iterable[int]) -> list[Expr]:
    """The gradient with respect to the direction, if that were free to change its length, from these `grad_geometry`.

    It needs no jacobian. A harmonic of degree l is a symmetric product of l directions, so its derivative is l times
    the step by which it comes from the harmonics of degree l - 1.
    """
    terms: list[Polynomial] = [[], [], []]
    for index in indices:
        degree = math.isqrt(index)
        step = harmonic_step(degree)[:, :, index - degree**2]
        for a, axis in np.argwhere(step).tolist():
            lower = harmonic((degree - 1) ** 2 + a) if degree > 1 else ONE
            terms[axis].append((degree * float(step[a, axis]), (lower, grad_geometry(index))))
    return [factorise(polynomial, [("grad geometry",)]) for polynomial in terms]
