"""A root-mean-square norm over a whole row, described for one column.

output = input · gain / √(Σ_columns metric · input² + EPSILON)
"""

from gpcalc.kernels.expression import apply, symbol

EPSILON = 1e-12
INPUT = symbol("input")
METRIC = symbol("metric")
GAIN = symbol("gain")
GRAD_OUTPUT = symbol("grad output")

# A first pass over the row sums these two. The second pass gets the sums as symbols.
SQUARE = METRIC * INPUT * INPUT
OVERLAP = GRAD_OUTPUT * GAIN * INPUT
SUM_OF_SQUARES = symbol("sum of squares")
SUM_OF_OVERLAPS = symbol("sum of overlaps")

FACTOR = apply("rsqrt", SUM_OF_SQUARES + EPSILON)
OUTPUT = INPUT * GAIN * FACTOR
GRAD_INPUT = FACTOR * (GRAD_OUTPUT * GAIN - METRIC * INPUT * (FACTOR * FACTOR * SUM_OF_OVERLAPS))
