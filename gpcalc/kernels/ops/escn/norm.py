"""The layer norm of features with several degrees. With degree 0 alone it is the usual layer norm."""

from collections.abc import Sequence

from gpcalc.kernels.expression import Expr, apply, total
from gpcalc.kernels.ops.escn.spec import NORM_EPSILON
from gpcalc.kernels.programs.stages import Field, Home
from gpcalc.kernels.programs.writer import ProgramWriter


def silu(x: Expr) -> Expr:
    return x * apply("sigmoid", x)


def normalised(writer: ProgramWriter, name: str, source: Field, channels: int, groups: Sequence[range]) -> list[Expr]:
    """Compute a row's statistics, and return each component's normalised value, for the caller's next formula.

    It needs the weights `name`_gain, which is [degree, channel], and `name`_bias, which is for the scalars.
    """
    degrees = [degree for group in groups for degree in group]
    gain = writer.given(f"{name}_gain", len(degrees) * channels, Home.WEIGHTS)
    bias = writer.given(f"{name}_bias", channels, Home.WEIGHTS)
    mean = writer.scratch(f"{name}_mean", 1, scalars=True)
    squares = writer.scratch(f"{name}_squares", len(groups), scalars=True)
    factors = writer.scratch(f"{name}_factors", len(groups), scalars=True)

    values = [[source[0] - mean[0]]]  # [degree][component]
    for degree in degrees[1:]:
        values.append([source[component * channels] for component in range(degree**2, (degree + 1) ** 2)])

    def mean_square(group: range) -> Expr:
        """Each degree counts the same, however many components it has."""
        sums = [total(value * value for value in values[degree]) * (1 / (2 * degree + 1)) for degree in group]
        return total(sums) * (1 / (len(group) * channels))

    writer.formula(channels, {mean[0]: source[0] * (1 / channels)})
    writer.formula(channels, {squares[index]: mean_square(group) for index, group in enumerate(groups)})
    writer.formula(1, {factors[index]: apply("rsqrt", squares[index] + NORM_EPSILON) for index in range(len(groups))})

    results = []
    for index, group in enumerate(groups):
        for degree in group:
            results += [value * (factors[index] * gain[degree * channels]) for value in values[degree]]
    results[0] = results[0] + bias[0]
    return results
