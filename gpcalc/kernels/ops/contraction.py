"""MACE's symmetric contraction, described for one atom and one channel: a polynomial in the channel's components.

    output[c] = Σ_terms of c   coefficient[term] · Π_(i in the term's factors) input[i]

The symbols are `input`, `coefficient`, which depends on the element and the channel, and `grad output`.

Terms that differ only in their last factor make a group. Their common, *leading* factors are multiplied once.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from gpcalc.kernels.expression import Expr, gradient, product, symbol, total
from gpcalc.kernels.irreps import Irreps


class Monomial(NamedTuple):
    """One term of the polynomial."""

    factors: tuple[int, ...]  # components of the input, ascending
    output: int


class Part(NamedTuple):
    """An expression that is to be added to one component of the result. Parts are small, so few values are alive."""

    component: int
    value: Expr


class _Member(NamedTuple):
    """A term within its group."""

    coefficient: Expr
    last: int  # its last factor
    output: int


@dataclass(frozen=True)
class ContractionSpec:
    """Every block has the same channels, so a row is [component, channel]. The terms of a group must adjoin."""

    inputs: Irreps
    outputs: Irreps
    terms: tuple[Monomial, ...]

    @property
    def channels(self) -> int:
        return self.inputs[0].channels

    def forward(self) -> list[Part]:
        """The parts of the outputs."""
        parts = []
        for leading, members in self._groups():
            for output in sorted({member.output for member in members}):
                own = [member.coefficient * _input(member.last) for member in members if member.output == output]
                parts.append(Part(output, _product_of(leading) * total(own)))
        return parts

    def reverse(self) -> list[Part]:
        """The parts of the inputs' gradients.

        A group adds leading product · Σ_last weight[last] · input[last] to Σ_c grad_output[c] · output[c].
        """
        parts = []
        for leading, members in self._groups():
            weights = {}
            for last in sorted({member.last for member in members}):
                own = [member for member in members if member.last == last]
                weights[last] = total(member.coefficient * symbol("grad output", member.output) for member in own)
                parts.append(Part(last, _product_of(leading) * weights[last]))

            rest = total(weight * _input(last) for last, weight in weights.items())
            distinct = sorted(set(leading))
            derivatives = gradient(_product_of(leading), [_input(index) for index in distinct])
            parts += [Part(index, rest * derivative) for index, derivative in zip(distinct, derivatives, strict=True)]
        return parts

    def grad_coefficients(self) -> list[Expr]:
        """The gradient of each term's coefficient."""
        return [
            _product_of(term.factors[:-1]) * symbol("grad output", term.output) * _input(term.factors[-1])
            for term in self.terms
        ]

    def _groups(self) -> list[tuple[tuple[int, ...], list[_Member]]]:
        """Each group's leading factors and its members."""
        groups = []
        for leading, numbers in itertools.groupby(range(len(self.terms)), key=lambda n: self.terms[n].factors[:-1]):
            members = [
                _Member(symbol("coefficient", n), self.terms[n].factors[-1], self.terms[n].output) for n in numbers
            ]
            groups.append((leading, members))
        return groups


def _input(index: int) -> Expr:
    return symbol("input", index)


def _product_of(indices: tuple[int, ...]) -> Expr:
    return product(_input(index) for index in indices)
