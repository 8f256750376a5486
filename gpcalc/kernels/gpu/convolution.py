"""The fused convolution on a tile of receivers.

One kernel, with edges as the lanes, writes a record of all that depends on geometry alone. The others have
channels as the lanes. Each takes a group of paths whose sums stay in registers.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.expression import ZERO, Expr, symbol
from gpcalc.kernels.gpu.source import WARP, Module, Printer, Source
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import (
    VECTOR,
    WEIGHT,
    ConvolutionSpec,
    Path,
    coupled_adjoints,
    harmonic_indices,
    harmonics,
    jacobian,
)
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE
from gpcalc.kernels.tables.packed import control_column, controls_width, polynomial_width, row_width, slope_column
from gpcalc.kernels.tables.slopes import slope_rows

_HELD_REGISTERS = 64  # for what a kernel keeps from edge to edge; the loop's own values take about as many again


class Record:
    """An edge's first row in the table, the rows' weights and its harmonics; for the reverse, their slopes too."""

    def __init__(self, max_degree: int, order: int, reverse: bool) -> None:
        count = (max_degree + 1) ** 2
        keys: list[tuple] = [("row",), *(("basis", k) for k in range(order))]
        keys += [("harmonic", index) for index in range(1, count)]
        if reverse:
            keys += [("slope", k) for k in range(-1, order) if k]
            keys += [("jacobian", index, axis) for index in range(count) for axis in range(3)]
        self.slots = {key: slot for slot, key in enumerate(keys)}


def _begin(code: Source, columns: int, record: Record) -> str:
    """Declares the arguments that all kernels have, and returns the most edges that any of the program's rows has."""
    code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    code.array("senders", "edges", dtype="int32")
    code.array("records", "tile_edges", len(record.slots))  # the first is that of the first row's first edge
    code.tile(columns)
    code.line("origin = tl.load(edge_starts)")
    code.line("first = tl.load(edge_starts + row)")
    code.line("degree = tl.where(present, tl.load(edge_starts + row + 1) - first, 0).to(tl.int32)")
    return code.let("tl.max(degree)")


def generate_records(module: Module, max_degree: int, order: int, reverse: bool) -> None:
    """It fills `records`."""
    code = module.kernel()
    layout = Record(max_degree, order, reverse)
    most = _begin(code, WARP, layout)
    slots = layout.slots
    stride = polynomial_width(order)
    code.array("receiver_numbers", ROWS, dtype="int64")
    code.array("sender_numbers", "sender_count", dtype="int64")
    code.array("vectors", "edges", 3)
    code.array("polynomials", "intervals", order, polynomial_width(order))
    code.array("knots", "intervals")
    code.array("scales", "splines", 2)
    code.array("grids", "cells", dtype="int32")
    code.array("first_rows", "intervals", dtype="int32")
    code.array("grid_starts", "splines", dtype="int32")
    code.array("choices", ATOMIC_NUMBERS, ATOMIC_NUMBERS, dtype="int32")
    with code.loop(0, most, code.lanes) as step:
        live = code.let(f"{step} + lane < degree")
        edge = code.let(f"tl.where({live}, first + {step} + lane, origin)")
        vector = [code.load(f"vectors + {edge} * 3 + {axis}") for axis in range(3)]
        distance = code.let(f"tl.sqrt({' + '.join(f'{v} * {v}' for v in vector)})")
        pair = (
            f"tl.load(receiver_numbers + row) * {ATOMIC_NUMBERS} + tl.load(sender_numbers + tl.load(senders + {edge}))"
        )
        spline = code.load(f"choices + ({pair})")
        cell = code.let(f"tl.minimum({distance} * tl.load(scales + {spline} * 2), tl.load(scales + {spline} * 2 + 1))")
        below = code.load(f"grids + tl.load(grid_starts + {spline}) + {cell}.to(tl.int32)")
        interval = code.let(f"{below} + ({distance} > tl.load(knots + {below} + 1)).to(tl.int32)")
        offset = code.let(f"{distance} - tl.load(knots + {interval})")
        polynomial = code.let(f"polynomials + {interval} * {order * stride}")
        record = code.let(f"records + ({edge} - origin) * {len(slots)}")
        printer = Printer(code, dict(zip(VECTOR, vector, strict=True)))
        for (kind, *indices), slot in slots.items():
            if kind == "row":
                value = code.let(f"tl.load(first_rows + {interval}).to({code.real})")
            elif kind in ("basis", "slope"):
                column = indices[0] if kind == "basis" else slope_column(order, indices[0])
                value = code.load(f"{polynomial} + {(order - 1) * stride + column}")
                for power in reversed(range(order - 1)):
                    value = code.let(f"{value} * {offset} + tl.load({polynomial} + {power * stride + column})")
            elif kind == "harmonic":
                value = printer(harmonics(max_degree)[indices[0]])
            else:
                value = printer(jacobian(max_degree)[indices[0]][indices[1]])
            code.store(f"{record} + {slot}", value, live)


class _Edge:
    """What a kernel reads of one edge. A row that has run out of edges reads the tile's first, and is not `live`."""

    def __init__(self, code: Source, spec: ConvolutionSpec, record: Record, source: int, step: str) -> None:
        self._code, self._spec, self._slots = code, spec, record.slots
        self.live = code.let(f"{step} < degree")
        self.index = code.let(f"tl.where({self.live}, first + {step}, origin)")
        self._record = code.let(f"records + ({self.index} - origin) * {len(record.slots)}")
        self.recorded = cache(self._load)
        self.sender = code.let(f"tl.load(senders + {self.index}).to(tl.int64) * {width(spec.inputs)} + channel")
        before = sum(row_width(spec, earlier, WARP) for earlier in range(source))
        row = f"{self.recorded('row')}.to(tl.int64) * {row_width(spec, source, WARP)}"
        self._window = code.let(f"controls + table_rows.to(tl.int64) * {before} + {row} + channel")
        features = code.let(f"features + {self.sender}")
        self.inputs: dict[Expr, Callable[[], str]] = {
            symbol("feature", a): cache(partial(code.load, f"{features} + {column}"))
            for a, column in enumerate(spec.feature_columns(source))
        }
        angles = range(1, (spec.max_degree + 1) ** 2)
        self.inputs |= {symbol("harmonic", index): partial(self.recorded, "harmonic", index) for index in angles}

    def _load(self, *key: object) -> str:
        return self._code.load(f"{self._record} + {self._slots[key]}")

    def radial(self, path: Path, order: int, with_slope: bool) -> tuple[str, str]:
        """The basis sums to one, and its slopes to zero. Differences also keep the slope's digits."""
        code = self._code

        def control(k: int) -> str:
            return code.load(f"{self._window} + {control_column(self._spec, path, k, WARP)}")

        first = control(0)
        step = cache(lambda k: code.let(f"{control(k)} - {first}"))
        weight = code.let(" + ".join([first, *(f"{step(k)} * {self.recorded('basis', k)}" for k in range(1, order))]))
        if not with_slope:
            return weight, ""
        others = [k for k in slope_rows(order, code.dtype) if k]
        return weight, code.let(" + ".join(f"{step(k)} * {self.recorded('slope', k)}" for k in others))


def _pieces(
    module: Module, spec: ConvolutionSpec, record: Record, messages: str, held: Callable[[Path], int]
) -> Iterator[tuple[Source, list[Path], str]]:
    """A kernel for each group of paths, with the most edges of its rows. A group has one input block, and few degrees.

    `messages` names the argument that has a row for each receiver: the messages, or their gradient.
    """
    groups, room = list[list[Path]](), _HELD_REGISTERS // (2 if module.dtype == "float64" else 1)
    for path in sorted(spec.paths):
        if groups and groups[-1][0].source == path.source and sum(map(held, [*groups[-1], path])) <= room:
            groups[-1].append(path)
        else:
            groups.append([path])
    for group in groups:
        code = module.kernel()
        most = _begin(code, spec.channels(group[0]), record)
        code.array("features", "sender_count", width(spec.inputs))
        code.array(messages, ROWS, width(spec.messages))
        code.array("controls", "table_rows", controls_width(spec, WARP))
        code.size("table_rows")
        code.channels(spec.channels(group[0]))
        code.line(f"message = {messages} + row * {width(spec.messages)} + channel")
        yield code, group, most


def generate_convolution(module: Module, spec: ConvolutionSpec, order: int) -> None:
    record = Record(spec.max_degree, order, reverse=False)
    for code, group, most in _pieces(module, spec, record, "messages", lambda path: path.output.size + order):
        sums = {(path, c): code.zeros() for path in group for c in range(path.output.size)}
        with code.loop(0, most) as step:
            edge = _Edge(code, spec, record, group[0].source, step)
            for path in group:
                weight = code.let(f"tl.where({edge.live}, {edge.radial(path, order, with_slope=False)[0]}, 0.0)")
                printer = Printer(code, {**edge.inputs, WEIGHT: weight})
                for c, component in enumerate(spec.forward(path)):
                    code.line(f"{sums[path, c]} += {printer(component)}")
        for (path, c), running in sums.items():
            code.store(f"message + {spec.message_offsets(path)[c]}", running, "present & exist")


def generate_convolution_reverse(module: Module, spec: ConvolutionSpec, order: int, to_features: bool) -> None:
    """It adds to `grad_vectors`, and with `to_features` to `grad_features`."""
    record, formulas = Record(spec.max_degree, order, reverse=True), {path: spec.reverse(path) for path in spec.paths}
    coupled = {path: coupled_adjoints(parts) for path, parts in formulas.items()}
    for code, group, most in _pieces(module, spec, record, "grad_messages", lambda path: len(coupled[path]) + order):
        code.array("grad_vectors", "edges", 3)
        if to_features:
            code.array("grad_features", "sender_count", width(spec.inputs))
        held = {}
        for path in group:
            columns = enumerate(spec.message_offsets(path))
            printer = Printer(code, {symbol("adjoint", c): code.load(f"message + {at}", "exist") for c, at in columns})
            held[path] = {node: printer(node) for node in coupled[path]}

        with code.loop(0, most) as step:
            edge = _Edge(code, spec, record, group[0].source, step)
            by_angle: dict[int, str] = {}  # index 0 stands for the distance
            by_feature: dict[int, str] = {}
            for path in group:
                weight, slope = edge.radial(path, order, with_slope=True)
                printer = Printer(code, {**edge.inputs, **held[path], WEIGHT: weight})
                for a, part in enumerate(formulas[path]):
                    if to_features:
                        code.accumulate(by_feature, a, printer(part.feature))
                    for index, node in zip(harmonic_indices(path.degree), part.harmonics, strict=True):
                        if node is not ZERO:
                            code.accumulate(by_angle, index, printer(node))
                by_weight = " + ".join(printer(part.weight) for part in formulas[path])
                code.accumulate(by_angle, 0, code.let(f"{slope} * ({by_weight})"))
            for a, value in by_feature.items():
                column = spec.feature_columns(group[0].source)[a]
                code.add_atomically(f"grad_features + {edge.sender} + {column}", value, f"{edge.live} & exist")
            for axis in range(3):
                terms = " + ".join(f"{by} * {edge.recorded('jacobian', index, axis)}" for index, by in by_angle.items())
                code.add_atomically(f"grad_vectors + {edge.index} * 3 + {axis}", code.row_sum(terms), edge.live)
