"""A root-mean-square norm over a whole row, described for one column.

output = input · gain / √(Σ_columns metric · input² + EPSILON)
"""

from gpcalc.kernels.expression import apply, symbol

EPSILON = 1e-12
INPUT, METRIC, GAIN, ADJOINT = (symbol(kind) for kind in ("input", "metric", "gain", "adjoint"))
SQUARES, OVERLAPS = symbol("squares"), symbol("overlaps")  # the row's sums of SQUARE and of OVERLAP

SQUARE = METRIC * INPUT * INPUT
OVERLAP = ADJOINT * GAIN * INPUT
FACTOR = apply("rsqrt", SQUARES + EPSILON)
OUTPUT = INPUT * GAIN * FACTOR
BY_INPUT = FACTOR * (ADJOINT * GAIN - METRIC * INPUT * (FACTOR * FACTOR * OVERLAPS))
