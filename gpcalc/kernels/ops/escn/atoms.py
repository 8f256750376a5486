"""The programs over atoms: what comes before and after a block's messages, and the readout."""

import math
from functools import cache

from gpcalc.kernels.expression import apply
from gpcalc.kernels.ops.escn.norm import normalised, silu
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.kernels.programs.stages import Field, Home, Program
from gpcalc.kernels.programs.writer import ProgramWriter


@cache
def norm(spec: EscnSpec) -> Program:
    """outputs = norm(features)."""
    writer = ProgramWriter("norm", over_edges=False)
    features = writer.given("features", spec.width, Home.ROW)
    _normalise(writer, spec, features, writer.output("outputs", spec.width))
    return writer.finish()


@cache
def convolved_sums(spec: EscnSpec) -> Program:
    """features += the second convolution of the `sums` that `edges.messages` has left."""
    writer = ProgramWriter("convolved_sums", over_edges=False)
    sums = writer.given("sums", spec.sums_width, Home.ROW)
    messages = writer.scratch("messages", spec.width)
    for degree in spec.degrees():
        start = spec.sums_start(degree)
        lines = 2 * degree + 1
        part = writer.scratch(f"sums_{degree}", spec.sums_start(degree + 1) - start)
        writer.formula(part.width, {part[0]: sums[start]})
        target = messages.span(degree**2 * spec.channels, lines * spec.channels)
        writer.product(part.span(), target, f"second_{degree}", lines)
    features = writer.given("features", spec.width, Home.ROW)
    writer.formula(spec.width, {features[0]: messages[0]})
    return writer.finish()


@cache
def update(spec: EscnSpec) -> Program:
    """outputs = features + feed_forward(norm(features))."""
    writer = ProgramWriter("update", over_edges=False)
    features = writer.given("features", spec.width, Home.ROW)
    normal = writer.scratch("normal", spec.width)
    _normalise(writer, spec, features, normal)
    feed_forward = _spectral if spec.feed_forward == "spectral" else _on_grid
    change = feed_forward(writer, spec, normal)
    outputs = writer.output("outputs", spec.width)
    writer.formula(spec.width, {outputs[0]: features[0] + change[0]})
    return writer.finish()


@cache
def readout(spec: EscnSpec, widths: tuple[int, ...]) -> Program:
    """outputs = a perceptron of the scalars of norm(features), whose layers have these widths."""
    writer = ProgramWriter("readout", over_edges=False)
    features = writer.given("features", spec.width, Home.ROW)
    layer = writer.scratch("scalars", spec.channels)
    scalars, *_ = normalised(writer, "norm", features, spec.channels, spec.norm_groups)
    writer.formula(spec.channels, {layer[0]: scalars})
    for index, width in enumerate(widths):
        if index > 0:
            layer = _silu_of(writer, layer)
        layer = writer.linear(layer.span(), f"layer_{index}", width, biased=True)
    outputs = writer.output("outputs", layer.width)
    writer.formula(layer.width, {outputs[0]: layer[0]})
    return writer.finish()


def _normalise(writer: ProgramWriter, spec: EscnSpec, features: Field, target: Field) -> None:
    values = normalised(writer, "norm", features, spec.channels, spec.norm_groups)
    writer.formula(spec.channels, {target[component * spec.channels]: value for component, value in enumerate(values)})


def _silu_of(writer: ProgramWriter, source: Field) -> Field:
    target = writer.scratch(f"silu_{source.name}", source.width)
    writer.formula(source.width, {target[0]: silu(source[0])})
    return target


def _by_degree(writer: ProgramWriter, spec: EscnSpec, source: Field, name: str, channels: int) -> Field:
    """Mix the channels of each degree by its own matrix, `name`_degree. Only the scalars have a bias."""
    depth = source.width // spec.components
    target = writer.scratch(f"after_{name}", spec.components * channels)
    for degree in spec.degrees():
        lines = 2 * degree + 1
        part = source.span(degree**2 * depth, lines * depth)
        target_part = target.span(degree**2 * channels, lines * channels)
        writer.product(part, target_part, f"{name}_{degree}", lines, biased=degree == 0)
    return target


def _spectral(writer: ProgramWriter, spec: EscnSpec, normal: Field) -> Field:
    channels = spec.hidden_channels
    gates = writer.linear(normal.span(0, spec.channels), "gates", spec.max_degree * channels, biased=True)
    hidden = _by_degree(writer, spec, normal, "widen", channels)
    gated = writer.scratch("gated", hidden.width)
    writer.formula(channels, {gated[0]: silu(hidden[0])})
    for degree in spec.degrees()[1:]:
        gate = apply("sigmoid", silu(gates[(degree - 1) * channels]))
        columns = range(degree**2 * channels, (degree + 1) ** 2 * channels, channels)
        writer.formula(channels, {gated[column]: gate * hidden[column] for column in columns})
    return _by_degree(writer, spec, gated, "narrow", spec.channels)


def _on_grid(writer: ProgramWriter, spec: EscnSpec, normal: Field) -> Field:
    points = math.prod(spec.grid_shape(spec.max_degree))
    layer = writer.blend(normal.span(), "to_grid", points, spec.channels)
    for index, width in enumerate([spec.hidden_channels, spec.hidden_channels, spec.channels]):
        source = _silu_of(writer, layer) if index > 0 else layer
        layer = writer.scratch(f"after_layer_{index}", points * width)
        writer.product(source.span(), layer.span(), f"layer_{index}", lines=points)
    return writer.blend(layer.span(), "from_grid", spec.components, spec.channels)
