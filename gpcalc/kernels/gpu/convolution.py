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
from gpcalc.kernels.tables.packed import control_column, polynomial_width, row_width, slope_column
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


def _begin(code: Source, columns: int) -> str:
    """Declares (edge starts, senders, records), and returns the most edges that any of the program's rows has."""
    code.pointers("starts", to="i64")
    code.pointers("senders", to="i32")
    code.pointers("records")
    code.tile(columns)
    code.line("origin = tl.load(starts)")
    code.line("first = tl.load(starts + row)")
    code.line("degree = tl.where(present, tl.load(starts + row + 1) - first, 0).to(tl.int32)")
    return code.let("tl.max(degree)")


def generate_records(module: Module, max_degree: int, order: int, reverse: bool) -> None:
    """(edge starts, senders, records, receivers' numbers, numbers by sender, vectors, *the table's lookup)"""
    code = module.kernel()
    most, slots = _begin(code, WARP), Record(max_degree, order, reverse).slots
    stride = polynomial_width(order)
    code.pointers("receiver_numbers", "sender_numbers", to="i64")
    code.pointers("vectors", "polynomials", "knots", "scales")
    code.pointers("grids", "first_rows", "grid_starts", "choices", to="i32")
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
    module: Module, spec: ConvolutionSpec, held: Callable[[Path], int]
) -> Iterator[tuple[Source, list[Path], str]]:
    """A kernel for each group of paths, with the most edges of its rows. A group has one input block, and few degrees.

    They begin with (edge starts, senders, records, features, messages or their adjoints, the table's rows, controls).
    """
    groups, room = list[list[Path]](), _HELD_REGISTERS // (2 if module.dtype == "float64" else 1)
    for path in sorted(spec.paths):
        if groups and groups[-1][0].source == path.source and sum(map(held, [*groups[-1], path])) <= room:
            groups[-1].append(path)
        else:
            groups.append([path])
    for group in groups:
        code = module.kernel()
        most = _begin(code, spec.channels(group[0]))
        code.pointers("features", "messages")
        code.integers("table_rows")
        code.pointers("controls")
        code.channels(spec.channels(group[0]))
        code.line(f"message = messages + row * {width(spec.messages)} + channel")
        yield code, group, most


def generate_forward(module: Module, spec: ConvolutionSpec, order: int) -> None:
    record = Record(spec.max_degree, order, reverse=False)
    for code, group, most in _pieces(module, spec, lambda path: path.output.size + order):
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


def generate_reverse(module: Module, spec: ConvolutionSpec, order: int, to_features: bool) -> None:
    """The further arguments are dE/d vectors and dE/d features. Both are added to."""
    record, formulas = Record(spec.max_degree, order, reverse=True), {path: spec.reverse(path) for path in spec.paths}
    coupled = {path: coupled_adjoints(parts) for path, parts in formulas.items()}
    for code, group, most in _pieces(module, spec, lambda path: len(coupled[path]) + order):
        code.pointers("by_vector", "by_feature")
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
                code.add_atomically(f"by_feature + {edge.sender} + {column}", value, f"{edge.live} & exist")
            for axis in range(3):
                terms = " + ".join(f"{by} * {edge.recorded('jacobian', index, axis)}" for index, by in by_angle.items())
                code.add_atomically(f"by_vector + {edge.index} * 3 + {axis}", code.row_sum(terms), edge.live)
