"""Sums over all pairs within a wide cutoff, described for one pair: the three sweeps of D3(BJ) dispersion.

Symbols: `vector` (from the receiver to the sender), SQUARE (its squared length, or a harmless value for a pair
that does not count), INSIDE (one or zero), `own` (values of the receiver, for the sender's element) and `other`
(values of the sender). Grimme et al., doi:10.1063/1.3382344 and doi:10.1002/jcc.21759.
"""

from dataclasses import dataclass
from typing import ClassVar

from gpcalc.domain.conventions import VOIGT
from gpcalc.kernels.expression import ONE, Expr, apply, gradient, symbol, total
from gpcalc.kernels.ops.convolution import VECTOR

REFERENCES = 7  # the most reference systems that an element has
SQUARE, INSIDE = symbol("square"), symbol("inside")
_STEEPNESS = 16.0  # of the counting function


@dataclass(frozen=True)
class PairSum:
    cutoff: float
    own_columns: ClassVar[int]
    other_columns: ClassVar[int]

    def terms(self) -> list[Expr]:
        raise NotImplementedError


def _count() -> Expr:
    return apply("sigmoid", _STEEPNESS * (symbol("own", 0) * apply("rsqrt", SQUARE)) - _STEEPNESS)


def _force_and_virial(slope: Expr) -> list[Expr]:
    """From d(the pair's energy)/d SQUARE. The receiver gets half of the virial."""
    pulls = [slope * component for component in VECTOR]
    return [2.0 * pull for pull in pulls] + [pulls[a] * VECTOR[b] for a, b in VOIGT]


class Coordination(PairSum):
    """The coordination number. Own: the sum of the covalent radii."""

    own_columns, other_columns = 1, 0

    def terms(self) -> list[Expr]:
        return [INSIDE * _count()]


@dataclass(frozen=True)
class Attraction(PairSum):
    """The receiver's energy, dE/d(its coordination number), and the force and virial at fixed coordination numbers.

    Own: its C6 with each of the sender's references, their slopes in its coordination number, then s6, s8 C8 / C6,
    and the damping radius to the sixth and eighth. Other: the weights of the sender's references.
    """

    fade: float  # the width, up to the cutoff, over which a quintic step takes the energy to zero
    own_columns, other_columns = 2 * REFERENCES + 4, REFERENCES

    def terms(self) -> list[Expr]:
        c6, c6_slope = (
            total(symbol("own", start + k) * symbol("other", k) for k in range(REFERENCES)) for start in (0, REFERENCES)
        )
        s6, s8, radius6, radius8 = (symbol("own", 2 * REFERENCES + k) for k in range(4))
        fourth, step = SQUARE * SQUARE, ONE
        if self.fade:
            t = apply("saturate", (self.cutoff - SQUARE * apply("rsqrt", SQUARE)) * (1 / self.fade))
            step = t * t * t * (t * (6.0 * t - 15.0) + 10.0)
        shape = s6 * apply("reciprocal", fourth * SQUARE + radius6) + s8 * apply(
            "reciprocal", fourth * fourth + radius8
        )
        per_c6 = -1.0 * INSIDE * step * shape
        (slope,) = gradient(per_c6, [SQUARE])
        return [0.5 * c6 * per_c6, c6_slope * per_c6, *_force_and_virial(c6 * slope)]


class CoordinationForce(PairSum):
    """The force and virial through the coordination numbers.

    Own: the sum of the covalent radii, and dE/d(its coordination number). Other: the same derivative.
    """

    own_columns, other_columns = 2, 1

    def terms(self) -> list[Expr]:
        (slope,) = gradient(_count(), [SQUARE])
        return _force_and_virial(INSIDE * (symbol("own", 1) + symbol("other", 0)) * slope)
