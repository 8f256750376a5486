"""The repulsion of a close pair, described for one edge. `nn/equivariant/repulsion.py` defines it."""

from gpcalc.kernels.expression import Expr, apply, gradient, product, symbol, total

EXPONENTIALS = 4  # in the screening function

DISTANCE = symbol("distance")
PAIR = [symbol("pair", column) for column in range(3)]  # a row of the table of pairs
SCREENING = [symbol("screening", index) for index in range(2 * EXPONENTIALS)]  # the table of exponentials, flat


def energy_and_slope(power: int) -> tuple[Expr, Expr]:
    """Half of the pair's energy, and its derivative by the distance. Both hold only below the pair's limit."""
    limit, inverse_length, strength = PAIR
    reduced = -1.0 * (DISTANCE * inverse_length)
    exponentials = zip(SCREENING[::2], SCREENING[1::2], strict=True)
    screened = total(amplitude * apply("exp", decay * reduced) for amplitude, decay in exponentials)

    x = DISTANCE * apply("reciprocal", limit)
    p = power
    fading = 1.0 - product([x] * p) * ((p + 1) * (p + 2) / 2 - p * (p + 2) * x + p * (p + 1) / 2 * x * x)

    energy = strength * apply("reciprocal", DISTANCE) * screened * fading
    (slope,) = gradient(energy, [DISTANCE])
    return energy, slope
