"""The product basis of a student: every way to couple up to three of an atom's messages into one irrep.

A channel's components are those of degree 0, then of degree 1, and so on. A *coupling* is a polynomial in them that
turns like its output does. Stored weights belong to the couplings in the order in which they are made here.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from gpcalc.kernels.irreps import clebsch_gordan
from gpcalc.kernels.ops.contraction import Monomial

_CANCELLED = 1e-9  # a sum of coefficients below this is zero but for rounding

Coupling = dict[Monomial, float]


class Products(NamedTuple):
    """The terms are in the order that a `ContractionSpec` needs."""

    terms: tuple[Monomial, ...]
    basis: np.ndarray  # [terms, couplings]
    orders: np.ndarray  # [couplings]: how many messages each multiplies


@cache
def products(input_degree: int, output_degree: int, correlation: int) -> Products:
    """Return independent couplings of up to `correlation` factors, for inputs and outputs up to these degrees."""
    couplings: list[Coupling] = []
    for degree in range(output_degree + 1):
        for order in range(1, correlation + 1):
            couplings += _independent(_couplings(input_degree, degree, order))
    distinct = {term for coupling in couplings for term in coupling}
    terms = sorted(distinct, key=lambda term: (term.factors[:-1], term))
    orders = [len(next(iter(coupling)).factors) for coupling in couplings]
    return Products(tuple(terms), _as_columns(couplings, terms), np.array(orders))


def _couplings(input_degree: int, output: int, order: int) -> Iterator[Coupling]:
    for degrees in itertools.combinations_with_replacement(range(input_degree + 1), order):
        if (sum(degrees) + output) % 2:  # it would have the wrong parity
            continue
        for tensor in _coupled(degrees, output):
            coupling: Coupling = defaultdict(float)
            for *components, result in np.argwhere(tensor).tolist():
                factors = sorted(degree**2 + component for degree, component in zip(degrees, components, strict=True))
                coupling[Monomial(tuple(factors), output**2 + result)] += tensor[(*components, result)]
            yield {term: value for term, value in coupling.items() if abs(value) > _CANCELLED}


def _coupled(degrees: tuple[int, ...], output: int) -> Iterator[np.ndarray]:
    """Yield tensors with an axis for each factor and one for the output. They keep a variance of one."""
    *earlier, last = degrees
    if not earlier:
        if last == output:
            yield np.eye(2 * output + 1)
        return
    for between in range(abs(output - last), output + last + 1):
        for tensor in _coupled(tuple(earlier), between):
            yield np.tensordot(tensor, np.sqrt(2 * output + 1) * clebsch_gordan(between, last, output), axes=1)


def _independent(candidates: Iterator[Coupling]) -> list[Coupling]:
    """Leave out each one that is zero, or a sum of earlier ones."""
    kept: list[Coupling] = []
    for candidate in candidates:
        terms = sorted({term for coupling in [*kept, candidate] for term in coupling})
        if candidate and np.linalg.matrix_rank(_as_columns([*kept, candidate], terms), tol=_CANCELLED) > len(kept):
            kept.append(candidate)
    return kept


def _as_columns(couplings: list[Coupling], terms: list[Monomial]) -> np.ndarray:
    return np.array([[coupling.get(term, 0.0) for coupling in couplings] for term in terms])
