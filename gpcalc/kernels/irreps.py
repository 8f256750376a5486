"""Irreducible representations of O(3), the feature layout, and Clebsch-Gordan coefficients.

Bases and signs are those of e3nn 0.5 and later, in which the checkpoints' weights are expressed.
"""

import math
import re
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np


class Irrep(NamedTuple):
    """How a feature changes when the structure is rotated or mirrored. Degree 0 is a scalar, and 1 a vector."""

    degree: int
    parity: int  # +1 even, -1 odd

    @property
    def size(self) -> int:
        """The number of components."""
        return 2 * self.degree + 1


SCALAR = Irrep(0, 1)


class Block(NamedTuple):
    """`channels` copies of one irrep, stored as [component, channel]."""

    channels: int
    irrep: Irrep

    @property
    def width(self) -> int:
        return self.channels * self.irrep.size


Irreps = tuple[Block, ...]  # a row of features is its blocks, one after another


def parse_irreps(text: str) -> Irreps:
    """Read e3nn's notation, such as `128x0e+64x1o`."""
    blocks = []
    for term in text.split("+"):
        match = re.fullmatch(r"(?:(\d+)x)?(\d+)([eo])", term.strip())
        if match is None:
            raise ValueError(f"{text!r} is not a list of irreps such as '128x0e+64x1o'")
        channels, degree, parity = match.groups(default="1")
        blocks.append(Block(int(channels), Irrep(int(degree), 1 if parity == "e" else -1)))
    return tuple(blocks)


def width(irreps: Irreps) -> int:
    """The length of a row."""
    return sum(block.width for block in irreps)


def offsets(irreps: Irreps) -> list[int]:
    """Where each block begins in a row."""
    return [width(irreps[:index]) for index in range(len(irreps))]


def products(first: Irrep, second: Irrep) -> list[Irrep]:
    """The irreps that the tensor product of two contains."""
    degrees = range(abs(first.degree - second.degree), first.degree + second.degree + 1)
    return [Irrep(degree, first.parity * second.parity) for degree in degrees]


def _complex_coefficient(l1: int, m1: int, l2: int, m2: int, l3: int) -> float:
    """<l1 m1 l2 m2 | l3 m1+m2> by Racah's formula, without the factors that do not depend on m."""
    m3 = m1 + m2
    factorial = math.factorial
    series = Fraction(0)
    for k in range(l1 + l2 - l3 + 1):
        terms = (k, l1 + l2 - l3 - k, l1 - m1 - k, l2 + m2 - k, l3 - l2 + m1 + k, l3 - l1 - m2 + k)
        if min(terms) >= 0:
            series += Fraction((-1) ** k, math.prod(map(factorial, terms)))
    degrees_and_orders = ((l1, m1), (l2, m2), (l3, m3))
    return float(series) * math.sqrt(math.prod(factorial(n + m) * factorial(n - m) for n, m in degrees_and_orders))


def _real_to_complex(degree: int) -> np.ndarray:
    """The matrix that takes real spherical harmonics to complex ones."""
    change = np.zeros((2 * degree + 1, 2 * degree + 1), complex)
    change[degree, degree] = 1
    for m in range(1, degree + 1):
        change[degree - m, [degree + m, degree - m]] = np.array([1, -1j]) / math.sqrt(2)
        change[degree + m, [degree + m, degree - m]] = (-1) ** m * np.array([1, 1j]) / math.sqrt(2)
    return (-1j) ** degree * change  # this phase makes every real-basis coefficient real


@cache
def clebsch_gordan(l1: int, l2: int, l3: int) -> np.ndarray:
    """The invariant [2 l1 + 1, 2 l2 + 1, 2 l3 + 1] tensor in the real basis, with norm 1."""
    tensor = np.zeros((2 * l1 + 1, 2 * l2 + 1, 2 * l3 + 1))
    for m1 in range(-l1, l1 + 1):
        for m2 in range(max(-l2, -l3 - m1), min(l2, l3 - m1) + 1):
            tensor[l1 + m1, l2 + m2, l3 + m1 + m2] = _complex_coefficient(l1, m1, l2, m2, l3)
    changes = _real_to_complex(l1), _real_to_complex(l2), _real_to_complex(l3).conj()
    real = np.einsum("abc,ai,bj,ck->ijk", tensor, *changes, optimize=True).real
    real = real / np.linalg.norm(real)
    real[abs(real) < 1e-12] = 0
    return real


@cache
def harmonic_step(degree: int) -> np.ndarray:
    """T with Y_degree[c] = sum T[a, b, c] Y_(degree-1)[a] n[b], for a unit vector n and |Y_l|² = 2 l + 1."""
    tensor = clebsch_gordan(degree - 1, 1, degree)
    # Along the polar axis, y, only the middle component of each harmonic is non-zero, and it is positive.
    return tensor * math.sqrt((2 * degree + 1) / (2 * degree - 1)) / tensor[degree - 1, 1, degree]
