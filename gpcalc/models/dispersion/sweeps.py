"""The formulas of D3(BJ) dispersion, as three sums over pairs.

Grimme et al., doi:10.1063/1.3382344 and doi:10.1002/jcc.21759. A pair's C6 depends on the coordination numbers of its
two atoms, so the first sum counts neighbours, the second gives the energy, and the third adds the forces that act
through the coordination numbers. `kernels/ops/pairs.py` explains the symbols.
"""

from dataclasses import replace
from functools import cache

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.expression import ONE, Expr, apply, gradient, symbol, total
from gpcalc.kernels.ops.harmonics import VECTOR
from gpcalc.kernels.ops.pairs import INSIDE, SQUARE, PairSum

REFERENCES = 7  # the most reference systems that an element has
_STEEPNESS = 16.0  # of the counting function


def _count() -> Expr:
    """How much the sender counts as a neighbour: it falls from one to zero around the sum of the covalent radii."""
    radius_sum = symbol("own", 0)
    return apply("sigmoid", _STEEPNESS * (radius_sum * apply("rsqrt", SQUARE)) - _STEEPNESS)


def _force_and_virial(grad_square: Expr) -> list[Expr]:
    """From the gradient of the pair's energy with respect to SQUARE. The receiver gets half of the virial."""
    pulls = [grad_square * component for component in VECTOR]
    return [2.0 * pull for pull in pulls] + [pulls[a] * VECTOR[b] for a, b in VOIGT]


def _fading(cutoff: float, fade: float) -> Expr:
    """A quintic step from one to zero, over the last `fade` Å before the cutoff."""
    if not fade:
        return ONE
    distance = SQUARE * apply("rsqrt", SQUARE)
    t = apply("saturate", (cutoff - distance) * (1 / fade))
    return t * t * t * (t * (6.0 * t - 15.0) + 10.0)


@cache
def coordination_sum(cutoff: float) -> PairSum:
    """One term: the coordination number. The one own value is the sum of the covalent radii."""
    return PairSum(cutoff, own_columns=1, other_columns=0, terms=(INSIDE * _count(),))


@cache
def attraction_sum(cutoff: float, fade: float) -> PairSum:
    """The terms are the receiver's energy, the gradient with respect to its coordination number, and the force and
    the virial at fixed coordination numbers.

    The own values are the receiver's C6 with each of the sender's references, the slopes of those in the receiver's
    coordination number, then s6, s8 · C8 / C6, and the damping radius to the sixth and to the eighth power. The other
    values are the weights of the sender's references.
    """
    c6 = total(symbol("own", k) * symbol("other", k) for k in range(REFERENCES))
    c6_slope = total(symbol("own", REFERENCES + k) * symbol("other", k) for k in range(REFERENCES))
    s6, s8, radius6, radius8 = (symbol("own", 2 * REFERENCES + k) for k in range(4))

    fourth_power = SQUARE * SQUARE
    sixth_order = s6 * apply("reciprocal", fourth_power * SQUARE + radius6)
    eighth_order = s8 * apply("reciprocal", fourth_power * fourth_power + radius8)
    energy_per_c6 = -1.0 * INSIDE * _fading(cutoff, fade) * (sixth_order + eighth_order)
    (slope_per_c6,) = gradient(energy_per_c6, [SQUARE])
    terms = (0.5 * c6 * energy_per_c6, c6_slope * energy_per_c6, *_force_and_virial(c6 * slope_per_c6))
    return PairSum(cutoff, own_columns=2 * REFERENCES + 4, other_columns=REFERENCES, terms=terms)


@cache
def coordination_force_sum(cutoff: float) -> PairSum:
    """The terms are the force and the virial that act through the coordination numbers.

    The own values are the sum of the covalent radii, and the gradient with respect to the receiver's coordination
    number. The one other value is that gradient for the sender.
    """
    (count_slope,) = gradient(_count(), [SQUARE])
    grad_count = symbol("own", 1) + symbol("other", 0)  # the pair adds to both coordination numbers
    terms = _force_and_virial(INSIDE * grad_count * count_slope)
    return PairSum(cutoff, own_columns=2, other_columns=1, terms=tuple(terms))


@cache
def coordination_rate_sum(cutoff: float) -> PairSum:
    """One term: the time derivative of the coordination number.

    The own values are the sum of the covalent radii, and the receiver's velocity. The others are the sender's velocity.
    """
    (count_slope,) = gradient(_count(), [SQUARE])
    approach = total(VECTOR[axis] * (symbol("other", axis) - symbol("own", 1 + axis)) for axis in range(3))
    return PairSum(cutoff, own_columns=4, other_columns=3, terms=(2.0 * INSIDE * count_slope * approach,))


@cache
def attraction_sum_with_moment(cutoff: float, fade: float) -> PairSum:
    """Three more terms, for the heat flux: Σ vector · the slope of the sender's energy in the receiver's number."""
    plain = attraction_sum(cutoff, fade)
    moments = [0.5 * plain.terms[1] * component for component in VECTOR]
    return replace(plain, terms=(*plain.terms, *moments))
