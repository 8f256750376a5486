"""MACE's symmetric contraction, described for one atom and one channel: a polynomial in the channel's components.

    output[c] = Σ_terms of c   coefficient[term] · Π_(i in the term's factors) input[i]

Symbols: `input`, `coefficient` (they depend on the element and the channel), and `adjoint` (dE/d output).
"""

import itertools
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import NamedTuple

from gpcalc.kernels.expression import ONE, Expr, gradient, symbol, total
from gpcalc.kernels.irreps import Irreps


class Term(NamedTuple):
    factors: tuple[int, ...]  # components of the input, ascending
    output: int


@dataclass(frozen=True)
class ContractionSpec:
    """Every block has the same channels, so a row is [component, channel]. Terms with equal leading factors adjoin."""

    inputs: Irreps
    outputs: Irreps
    terms: tuple[Term, ...]

    @property
    def channels(self) -> int:
        return self.inputs[0].channels

    def forward(self) -> list[tuple[int, Expr]]:
        """Small parts, each to be added to one output. Within a part the leading factors are multiplied once."""
        parts = []
        for leading, members in self._groups():
            for output in sorted({term.output for _, term in members}):
                own = [symbol("coefficient", n) * _last(term) for n, term in members if term.output == output]
                parts.append((output, _product(leading) * total(own)))
        return parts

    def reverse(self) -> list[tuple[int, Expr]]:
        """Parts of the gradient of adjoint · output, each to be added to one input's."""
        parts = []
        for leading, members in self._groups():
            lasts = sorted({term.factors[-1] for _, term in members})
            weights = [
                total(
                    symbol("coefficient", n) * symbol("adjoint", t.output) for n, t in members if t.factors[-1] == last
                )
                for last in lasts
            ]
            parts += [(last, _product(leading) * weight) for last, weight in zip(lasts, weights, strict=True)]
            rest = total(weight * symbol("input", last) for last, weight in zip(lasts, weights, strict=True))
            distinct = sorted(set(leading))
            slopes = gradient(_product(leading), [symbol("input", index) for index in distinct])
            parts += [(index, rest * slope) for index, slope in zip(distinct, slopes, strict=True)]
        return parts

    def _groups(self) -> list[tuple[tuple[int, ...], list[tuple[int, Term]]]]:
        grouped = itertools.groupby(enumerate(self.terms), key=lambda item: item[1].factors[:-1])
        return [(leading, list(members)) for leading, members in grouped]


def _last(term: Term) -> Expr:
    return symbol("input", term.factors[-1])


def _product(indices: tuple[int, ...]) -> Expr:
    return reduce(mul, (symbol("input", index) for index in indices), ONE)
