"""The programs over edges: the first features of an atom, and the messages of a block.

They give what the plain layers do, with two exact savings.

1. A complex product takes three real ones, not four.
2. The second convolution is linear, and has the same weights for all edges. So each edge only adds its activations,
   times the elements of its rotation, to its receiver's *sums*. `atoms.convolved_sums` applies the weights to those,
   once for each atom.
"""

import math
from collections.abc import Callable
from functools import cache

from gpcalc.kernels.expression import Expr, apply, total
from gpcalc.kernels.ops.escn.frame import Frame, describe_frame
from gpcalc.kernels.ops.escn.norm import silu
from gpcalc.kernels.ops.escn.radial import LastLayer, describe_radial
from gpcalc.kernels.ops.escn.spec import EMBEDDING_DIVISOR, Component, EscnSpec
from gpcalc.kernels.programs.stages import Field, Home, Program
from gpcalc.kernels.programs.writer import ProgramWriter

WORTH_KEEPING = ("gates", "hidden")  # with these fields of `messages`, its reverse pass spares the first convolution


@cache
def embedding(spec: EscnSpec, tabulated: bool) -> Program:
    """Each edge adds to its receiver's `features` a radial function of order 0, turned back from the edge's frame."""
    writer = ProgramWriter("embedding", over_edges=True)
    frame = describe_frame(writer, spec, max_order=0)
    last_layer = describe_radial(writer, spec, frame.distance, tabulated)
    radial = last_layer("radial_0", (spec.max_degree + 1) * spec.channels)
    features = writer.given("features", spec.width, Home.RECEIVER)
    _add_order_zero(writer, spec, frame, radial, frame.envelope * (1 / EMBEDDING_DIVISOR), features)
    return writer.finish()


@cache
def messages(spec: EscnSpec, tabulated: bool) -> Program:
    """From `sender_features` and `receiver_features`, add to `sums`, and add the second bias's share to `features`."""
    writer = ProgramWriter("messages", over_edges=True)
    frame = describe_frame(writer, spec, spec.max_order)
    last_layer = describe_radial(writer, spec, frame.distance, tabulated)
    gates, hidden = _first_convolution(writer, spec, frame, last_layer)
    activate = _gate if spec.activation == "gate" else _activate_on_grid
    _add_to_sums(writer, spec, frame, activate(writer, spec, frame, gates, hidden))

    bias = writer.given("second_bias", (spec.max_degree + 1) * spec.channels, Home.WEIGHTS)
    _add_order_zero(
        writer, spec, frame, bias.__getitem__, frame.envelope, writer.given("features", spec.width, Home.RECEIVER)
    )
    return writer.finish()


def _column(spec: EscnSpec, degree: int, order: int) -> int:
    """Where a component lies in a row of hidden channels in the edge's frame."""
    return spec.edge_components.index(Component(degree, order)) * spec.hidden_channels


def _first_convolution(
    writer: ProgramWriter, spec: EscnSpec, frame: Frame, last_layer: LastLayer
) -> tuple[Field, Field]:
    """Rotate both ends' features, scale them by the radial weights, and multiply each order by its matrices.

    With the complex weights a + ib, and the input x + iy, the output is a(x + y) - (a + b)y + i[a(x + y) + (b - a)x].
    """
    gates = writer.scratch("gates", spec.gates * spec.hidden_channels)
    hidden = writer.scratch("hidden", len(spec.edge_components) * spec.hidden_channels)
    ends = [
        writer.given("sender_features", spec.width, Home.SENDER),
        writer.given("receiver_features", spec.width, Home.RECEIVER),
    ]
    for order in range(spec.max_order + 1):
        inputs = _scaled_inputs(writer, spec, frame, last_layer, ends, order)
        columns = len(spec.degrees(order)) * spec.hidden_channels
        if order == 0:
            output = writer.linear(inputs[0].span(), "first_0", gates.width + columns, biased=True)
            writer.formula(gates.width, {gates[0]: output[0]})
            writer.formula(columns, {hidden[0]: output[gates.width]})
            continue
        of_real, of_imaginary, of_both = (
            writer.linear(source.span(), f"first_{order}_{part}", columns)
            for source, part in zip(inputs, ("real", "imaginary", "both"), strict=True)
        )
        real = hidden[_column(spec, order, order)]
        imaginary = hidden[_column(spec, order, -order)]
        writer.formula(columns, {real: of_both[0] - of_imaginary[0], imaginary: of_both[0] + of_real[0]})
    return gates, hidden


def _scaled_inputs(
    writer: ProgramWriter, spec: EscnSpec, frame: Frame, last_layer: LastLayer, ends: list[Field], order: int
) -> list[Field]:
    """What one order's products read, as [degree][end][channel]: x, and above order 0 also y and x + y."""
    channels = spec.channels
    width = len(spec.degrees(order)) * len(ends) * channels
    radial = last_layer(f"radial_{order}", width)
    inputs = [writer.scratch(f"scaled_{order}_{part}", width) for part in range(1 if order == 0 else 3)]

    for index, degree in enumerate(spec.degrees(order)):
        wigner = frame.wigners[degree]
        results: dict[Expr, Expr] = {}
        for side, end in enumerate(ends):
            column = (index * len(ends) + side) * channels
            features = [end[component * channels] for component in range(degree**2, (degree + 1) ** 2)]
            parts = [radial(column) * _dot(wigner[order], features)]
            if order > 0:
                parts.append(radial(column) * _dot(wigner[-order], features))
                parts.append(parts[0] + parts[1])
            results |= {field[column]: part for field, part in zip(inputs, parts, strict=True)}
        writer.formula(channels, results)
    return inputs


def _dot(left: list[Expr], right: list[Expr]) -> Expr:
    return total(a * b for a, b in zip(left, right, strict=True))


def _gate(writer: ProgramWriter, spec: EscnSpec, frame: Frame, gates: Field, hidden: Field) -> Field:
    """Scalars pass through SiLU, and each other degree is multiplied by its gate. The result has the envelope too."""
    channels = spec.hidden_channels
    activated = writer.scratch("activated", hidden.width)
    writer.formula(channels, {activated[0]: frame.envelope * silu(hidden[0])})
    for degree in spec.degrees()[1:]:
        factor = frame.envelope * apply("sigmoid", gates[(degree - 1) * channels])
        columns = [_column(spec, *component) for component in spec.edge_components if component.degree == degree]
        writer.formula(channels, {activated[column]: factor * hidden[column] for column in columns})
    return activated


def _activate_on_grid(writer: ProgramWriter, spec: EscnSpec, frame: Frame, gates: Field, hidden: Field) -> Field:
    """Apply SiLU at points on the sphere. The scalars come from the gates instead. The result has the envelope too."""
    channels = spec.hidden_channels
    copy = writer.scratch("copy_of_hidden", hidden.width)  # since a blend cannot read a field that is kept
    writer.formula(hidden.width, {copy[0]: hidden[0]})
    on_grid = writer.blend(copy.span(), "to_grid", math.prod(spec.grid_shape(spec.max_order)), channels)
    bent = writer.scratch("bent", on_grid.width)
    writer.formula(on_grid.width, {bent[0]: silu(on_grid[0])})
    components = writer.blend(bent.span(), "from_grid", len(spec.edge_components), channels)

    activated = writer.scratch("activated", hidden.width)
    writer.formula(channels, {activated[0]: frame.envelope * silu(gates[0])})
    writer.formula(hidden.width - channels, {activated[channels]: frame.envelope * components[channels]})
    return activated


def _add_to_sums(writer: ProgramWriter, spec: EscnSpec, frame: Frame, activated: Field) -> None:
    """Add each activation, times each element of the rotation back, to the sum that the same weights will meet."""
    channels = spec.hidden_channels
    sums = writer.given("sums", spec.sums_width, Home.RECEIVER)
    for degree in spec.degrees():
        terms = spec.terms(degree)
        wigner = frame.wigners[degree]
        for order in spec.orders(degree):
            results = {}
            for index, term in enumerate(terms):
                if term.order != order:
                    continue
                x = activated[_column(spec, term.input_degree, order)]
                y = activated[_column(spec, term.input_degree, -order)]
                for component, (plus, minus) in enumerate(zip(wigner[order], wigner[-order], strict=True)):
                    cell = sums[spec.sums_start(degree) + (component * len(terms) + index) * channels]
                    if order == 0:
                        results[cell] = plus * x
                    elif term.imaginary:
                        results[cell] = minus * x + plus * (-1.0 * y)
                    else:
                        results[cell] = plus * x + minus * y
            writer.formula(channels, results)


def _add_order_zero(
    writer: ProgramWriter, spec: EscnSpec, frame: Frame, values: Callable[[int], Expr], factor: Expr, features: Field
) -> None:
    """Rotate `values`, which are [degree, channel] of order 0, back from the edge's frame, and add them."""
    results = {}
    for degree in spec.degrees():
        value = factor * values(degree * spec.channels)
        for component, element in enumerate(frame.wigners[degree][0], start=degree**2):
            results[features[component * spec.channels]] = element * value
    writer.formula(spec.channels, results)
