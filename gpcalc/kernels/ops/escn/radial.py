"""The radial networks, which give each edge hundreds of weights from its length and its two elements.

A program either computes them, or reads them from a table. `backends/escn_tables.py` makes the tables, and says when.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from gpcalc.kernels.expression import Expr, apply, total
from gpcalc.kernels.ops.escn.norm import normalised, silu
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.kernels.programs.stages import Field, Home, TableRows
from gpcalc.kernels.programs.writer import ProgramWriter

SPLINE_ORDER = 6  # the rows of a table that one edge reads

Outputs = Callable[[int], Expr]  # those of the last layer, from this column on
LastLayer = Callable[[str, int], Outputs]  # takes the name and the width of one part of it


def describe_radial(writer: ProgramWriter, spec: EscnSpec, distance: Expr, tabulated: bool) -> LastLayer:
    """Write what the parts of the last layer share. Each part is written when it is asked for, just before its use."""
    if tabulated:
        return partial(_from_table, writer, _place_in_table(writer, distance))
    hidden = _hidden_layers(writer, spec, distance)
    return lambda name, width: writer.linear(hidden.span(), name, width, biased=True).__getitem__


def _hidden_layers(writer: ProgramWriter, spec: EscnSpec, distance: Expr) -> Field:
    """What the first layer makes of the two elements is worked out beforehand."""
    width = spec.edge_channels
    centres = writer.given("centres", spec.gaussians, Home.WEIGHTS)
    gaussians = writer.scratch("gaussians", spec.gaussians)
    offset = distance - centres[0]
    writer.formula(spec.gaussians, {gaussians[0]: apply("exp", spec.gaussian_exponent * (offset * offset))})

    of_sender = writer.given("of_sender", width, Home.SENDER_ELEMENT)
    of_receiver = writer.given("of_receiver", width, Home.RECEIVER_ELEMENT)
    layer = writer.scratch("radial_input", width)
    writer.formula(width, {layer[0]: of_sender[0] + of_receiver[0]})
    writer.product(gaussians.span(), layer.span(), "of_gaussians")

    def activated(name: str, source: Field) -> Field:
        (value,) = normalised(writer, name, source, width, groups=[range(1)])
        target = writer.scratch(f"after_{name}", width)
        writer.formula(width, {target[0]: silu(value)})
        return target

    layer = activated("radial_norm_0", layer)
    layer = writer.linear(layer.span(), "radial_middle", width, biased=True)
    return activated("radial_norm_1", layer)


def spline_basis(share: Any) -> list[Any]:
    """The weight of each row, so far into an interval, for a B-spline on even knots. It takes numbers or `Expr`s."""
    basis: list[Any] = [1.0]
    for degree in range(1, SPLINE_ORDER):  # the recursion of Cox and de Boor
        falling = [value * ((k + 1) - share) for k, value in enumerate(basis)]
        rising = [value * (share + (degree - k - 1)) for k, value in enumerate(basis)]
        basis = [(1 / degree) * (left + right) for left, right in zip([*falling, 0.0], [0.0, *rising], strict=True)]
    return basis


def _place_in_table(writer: ProgramWriter, distance: Expr) -> Field:
    """The weights of the edge's rows, and after them the number of the first row."""
    density = writer.given("intervals_per_angstrom", 1, Home.WEIGHTS, scalars=True)
    of_sender = writer.given("row_of_sender", 1, Home.SENDER_ELEMENT, scalars=True)
    of_receiver = writer.given("row_of_receiver", 1, Home.RECEIVER_ELEMENT, scalars=True)
    position = distance * density[0]
    interval = apply("floor", position)
    values = [*spline_basis(position - interval), of_sender[0] + of_receiver[0] + interval]
    place = writer.scratch("place_in_table", len(values), scalars=True)
    writer.formula(1, {place[column]: value for column, value in enumerate(values)})
    return place


def _from_table(writer: ProgramWriter, place: Field, name: str, width: int) -> Outputs:
    rows = TableRows(place.name, column=SPLINE_ORDER, height=SPLINE_ORDER)
    table = writer.declare(Field(f"{name}_table", SPLINE_ORDER * width, Home.TABLE, rows=rows), has_values=True)

    def outputs(column: int) -> Expr:
        """The weights sum to one, so a row may be taken out of the others. That keeps the digits of the slope."""
        controls = [table[k * width + column] for k in range(SPLINE_ORDER)]
        middle = controls[SPLINE_ORDER // 2]
        return total(
            [middle, *(place[k] * (other - middle) for k, other in enumerate(controls) if other is not middle)]
        )

    return outputs
