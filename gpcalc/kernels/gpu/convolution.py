"""The fused convolution on a tile of receivers.

One kernel, with edges as the lanes, writes a *record* for each edge of all that depends on its geometry alone. The
others have channels as the lanes. Each takes a group of paths whose sums stay in registers, and loops over the edges.
A thread takes up to four channels, so that it loads them at once and shares the work on the record among them.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from gpcalc.kernels.expression import ZERO, Expr, summands, symbol, total
from gpcalc.kernels.gpu.source import BYTES, WARP, WIDEST, Module, Printer, Source, Value
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops import spline
from gpcalc.kernels.ops.convolution import WEIGHT, ConvolutionSpec, Path, coupled_gradients, feature, grad_message
from gpcalc.kernels.ops.harmonics import (
    LENGTH,
    VECTOR,
    direction_from_harmonics,
    free_gradient,
    grad_geometry,
    harmonic,
    harmonic_indices,
    harmonics,
    inverse_length,
)
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE
from gpcalc.kernels.tables.packed import control_column, controls_width, row_width, slope_column, width_before
from gpcalc.kernels.tables.slopes import COMPUTED, slope_rows

_HELD_REGISTERS = 128  # for what a thread keeps from edge to edge, and for the controls that it loads ahead
_HELD_FOR_A_CHANNEL = 80  # with more, a kernel is so long that it is slow to compile
_FIRST_ROW = symbol("first row")  # of the controls; it is stored as a real
_INVERSE_LENGTH = symbol("inverse length")


class Record:
    """What an edge's record holds: its first row of controls, the spline's bases, and the geometry."""

    def __init__(self, max_degree: int, order: int, reverse: bool) -> None:
        # Each basis with its column in the table. The sums go by differences, and so need none for k = 0.
        self.bases = {spline.basis(k): k for k in range(1, order)}
        # Each value of the geometry with its formula in the vector.
        formulas = harmonics(max(max_degree, 1) if reverse else max_degree)  # degree 1 gives the direction
        self.geometry = {harmonic(index): formula for index, formula in enumerate(formulas) if index > 0}
        if reverse and order != COMPUTED:
            self.bases |= {spline.slope_basis(k): slope_column(order, k) for k in range(-1, order) if k != 0}
        if reverse:
            self.geometry[_INVERSE_LENGTH] = inverse_length()
        self.slots = {node: slot for slot, node in enumerate([_FIRST_ROW, *self.bases, *self.geometry])}
        self.width = len(self.slots)


def _begin(code: Source, columns: int, record: Record, per_thread: int = 1) -> str:
    """Declare the arguments that all kernels have, and return the most edges that any of the program's rows has.

    In the source it defines `origin`, the tile's first edge, and for each row `first` and `edge_count`.
    """
    code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
    code.array("senders", "edges", dtype="int32")
    code.array("records", "tile_edges", record.width)  # from `origin` on
    code.tile(columns, per_thread)
    code.line("origin = tl.load(edge_starts)")
    code.line("first = tl.load(edge_starts + row)")
    code.line("edge_count = tl.where(present, tl.load(edge_starts + row + 1) - first, 0).to(tl.int32)")
    return code.let("tl.max(edge_count)")


def generate_records(module: Module, max_degree: int, order: int, reverse: bool) -> None:
    """It fills `records`."""
    code = module.kernel()
    layout = Record(max_degree, order, reverse)
    most_edges = _begin(code, WARP, layout)
    code.array("receiver_numbers", ROWS, dtype="int64")
    code.array("sender_numbers", "sender_count", dtype="int64")
    code.array("vectors", "edges", 3)
    lookup = None if order == COMPUTED else spline.SplineLookup(code, order)

    with code.loop(0, most_edges, code.lanes) as step:
        live = code.let(f"{step} + lane < edge_count")
        edge = code.let(f"tl.where({live}, first + {step} + lane, origin)")
        record = code.let(f"records + ({edge} - origin) * {layout.width}")
        vector = [code.load(f"vectors + {edge} * 3 + {axis}") for axis in range(3)]
        if lookup is None:
            first_row = spline.computed_row(Value(code, code.let(f"{edge} - origin")), with_slopes=reverse)
        else:
            square = " + ".join(f"{component} * {component}" for component in vector)
            distance = Value(code, code.let(f"tl.sqrt({square})"))
            receiver_number = Value(code, code.load("receiver_numbers + row"))
            sender_number = Value(code, code.load(f"sender_numbers + tl.load(senders + {edge})"))
            interval = lookup.interval(distance, receiver_number, sender_number)
            first_row = lookup.first_row(interval)
            bases = lookup.bases(distance, interval, columns=list(layout.bases.values()))
            for node, value in zip(layout.bases, bases, strict=True):
                code.store(f"{record} + {layout.slots[node]}", str(value), live)
        code.store(f"{record} + {layout.slots[_FIRST_ROW]}", f"{first_row}.to({code.real})", live)
        printer = Printer(code, dict(zip(VECTOR, vector, strict=True)))
        for node, formula in layout.geometry.items():
            code.store(f"{record} + {layout.slots[node]}", printer(formula), live)


class _Edge:
    """What a kernel reads of one edge. A row that has run out of edges reads the tile's first, and is not `live`."""

    def __init__(self, code: Source, spec: ConvolutionSpec, layout: Record, source: int, step: str) -> None:
        self._code = code
        self._spec = spec
        self.live = code.let(f"{step} < edge_count")
        self.index = code.let(f"tl.where({self.live}, first + {step}, origin)")
        sender = code.let("next_sender")
        first_row = code.let("next_first_row")
        _look_ahead(code, layout, f"{step} + parts")

        record = code.let(f"records + ({self.index} - origin) * {layout.width}")
        # A printer's inputs. Each is loaded when it is first needed, and then only once.
        self.inputs: dict[Expr, Callable[[], str]] = {
            node: cache(partial(code.load, f"{record} + {slot}")) for node, slot in layout.slots.items()
        }

        self.sender = code.let(f"{sender}.to(tl.int64) * {width(spec.inputs)}")
        block = f"table_rows.to(tl.int64) * {width_before(spec, source, WARP)}"
        row = f"{first_row}.to(tl.int32).to(tl.int64) * {row_width(spec, source, WARP)}"
        self._window = code.let(f"controls + {block} + {row}")
        features = code.let(f"features + {self.sender}")
        for a, column in enumerate(spec.feature_columns(source)):
            self.inputs[feature(a)] = cache(partial(code.load, code.at_channels(f"{features} + {column}")))

    def spline_printer(self, path: Path, order: int) -> Printer:
        """A printer of the path's radial weight and its slope."""
        controls = {}
        for k in slope_rows(order, self._code.dtype):
            address = f"{self._window} + {control_column(self._spec, path, k, WARP)}"
            controls[spline.control(k)] = partial(self._code.load, self._code.at_channels(address))
        return Printer(self._code, self.inputs | controls)


def _look_ahead(code: Source, layout: Record, step: str) -> None:
    """Load what an edge's other addresses depend on, a step early. It defines `next_sender` and `next_first_row`."""
    edge = code.let(f"tl.where({step} < edge_count, first + {step}, origin)")
    code.line(f"next_sender = tl.load(senders + {edge}, mask=has_edges, other=0)")
    first_row = f"records + ({edge} - origin) * {layout.width} + {layout.slots[_FIRST_ROW]}"
    code.line(f"next_first_row = tl.load({first_row}, mask=has_edges, other=0.0)")


class _Group(NamedTuple):
    """The work of one kernel."""

    paths: list[Path]  # of one input block
    per_thread: int  # channels


def _groups(module: Module, spec: ConvolutionSpec, held: Callable[[Path], int]) -> list[_Group]:
    """As few paths and channels for each thread as it takes for the values that they hold to fit its registers.

    What is done once for an edge costs as much as a few paths. So an input block's paths stay together if they can,
    and then a thread takes as many channels as there is room for.
    """
    room = _HELD_REGISTERS * 4 // BYTES[module.dtype]
    groups = []
    for source in sorted({path.source for path in spec.paths}):
        paths = sorted(spec.paths_from(source))
        per_thread = WIDEST // BYTES[module.dtype]
        while per_thread > 1 and not (
            _divides(spec, source, per_thread) and per_thread * sum(map(held, paths)) <= room
        ):
            per_thread //= 2
        groups.append(_Group([], per_thread))
        for path in paths:
            if groups[-1].paths and sum(map(held, [*groups[-1].paths, path])) > min(room, _HELD_FOR_A_CHANNEL):
                groups.append(_Group([], per_thread))
            groups[-1].paths.append(path)
    return groups


def _divides(spec: ConvolutionSpec, source: int, per_thread: int) -> bool:
    """Whether so many channels for each thread fill whole warps, and all blocks begin on multiples of 16 bytes."""
    fills_warps = spec.inputs[source].channels % (WARP * per_thread) == 0
    return fills_warps and all(block.channels % 4 == 0 for block in spec.inputs)


def _begin_group(code: Source, spec: ConvolutionSpec, layout: Record, group: _Group, messages: str) -> str:
    """As `_begin`, for a kernel with channels as the lanes.

    `messages` names the argument with a row for each receiver. In the source, `message` points into that row, and
    the program takes every `parts`-th edge from `part` on.
    """
    channels = spec.channels(group.paths[0])
    most_edges = _begin(code, channels, layout, group.per_thread)
    code.array("features", "sender_count", width(spec.inputs))
    code.array(messages, ROWS, width(spec.messages))
    code.array("controls", "table_rows", controls_width(spec, WARP))
    code.size("table_rows")
    if group.per_thread > 1:
        code.aligned_arrays |= {"features", messages, "controls"}
    code.channels(channels)
    code.line(f"message = {messages} + row * {width(spec.messages)}")
    code.line(f"has_edges = tl.zeros_like(edge_count) < {most_edges}")  # any of the rows
    code.line("part = tl.program_id(2)")
    code.line("parts = tl.num_programs(2)")
    _look_ahead(code, layout, step="part")
    return most_edges


def generate_convolution(module: Module, spec: ConvolutionSpec, order: int) -> None:
    """It fills `messages`, or if it is launched in several parts, adds to them."""
    layout = Record(spec.max_degree, order, reverse=False)
    for group in _groups(module, spec, held=lambda path: path.output.size + order):
        code = module.kernel()
        most_edges = _begin_group(code, spec, layout, group, "messages")
        sums = {(path, c): code.zeros() for path in group.paths for c in range(path.output.size)}
        with code.loop("part", most_edges, "parts") as step:
            edge = _Edge(code, spec, layout, group.paths[0].source, step)
            for path in group.paths:
                weight = edge.spline_printer(path, order)(spline.weight(order, by_differences=True))
                if code.rows > 1:  # a row that is alone never runs out of edges
                    weight = code.let(f"tl.where({edge.live}, {weight}, 0.0)")
                printer = Printer(code, {**edge.inputs, WEIGHT: weight})
                for c, component in enumerate(spec.forward(path)):
                    for term in summands(component):
                        code.line(f"{sums[path, c]} += {printer(term)}")
        for branch, write in (("if parts == 1", code.store), ("else", code.add_atomically)):
            with code.block(branch):
                for (path, c), running in sums.items():
                    write(code.at_channels(f"message + {spec.message_offsets(path)[c]}"), running, "present & exist")


def generate_convolution_reverse(module: Module, spec: ConvolutionSpec, order: int, to_features: bool) -> None:
    """It adds to `grad_vectors`, and with `to_features` to `grad_features`."""
    layout = Record(spec.max_degree, order, reverse=True)
    formulas = {path: spec.reverse(path) for path in spec.paths}
    coupled = {path: coupled_gradients(parts) for path, parts in formulas.items()}
    for group in _groups(module, spec, held=lambda path: len(coupled[path]) + order):
        source = group.paths[0].source
        code = module.kernel()
        most_edges = _begin_group(code, spec, layout, group, "grad_messages")
        code.array("grad_vectors", "edges", 3)
        if to_features:
            code.array("grad_features", "sender_count", width(spec.inputs))
            if group.per_thread > 1:
                code.aligned_arrays.add("grad_features")
        held = {path: _couple(code, spec, path, coupled[path]) for path in group.paths}

        with code.loop("part", most_edges, "parts") as step:
            edge = _Edge(code, spec, layout, source, step)
            geometry_sums: dict[int, str] = {}  # the gradients of the length and of the harmonics, by index
            feature_sums: dict[int, str] = {}  # those of the feature's components
            for path in group.paths:
                of_spline = edge.spline_printer(path, order)
                weight = of_spline(spline.weight(order, by_differences=True))
                slope = of_spline(spline.slope(order, code.dtype, by_differences=True))
                printer = Printer(code, {**edge.inputs, **held[path], WEIGHT: weight})
                for a, part in enumerate(formulas[path]):
                    if to_features:
                        code.accumulate(feature_sums, a, printer(part.grad_feature))
                    for index, node in zip(harmonic_indices(path.degree), part.grad_harmonics, strict=True):
                        if node is not ZERO:
                            code.accumulate(geometry_sums, index, printer(node))
                grad_weight = " + ".join(printer(part.grad_weight) for part in formulas[path])
                code.accumulate(geometry_sums, LENGTH, code.let(f"{slope} * ({grad_weight})"))

            for a, value in feature_sums.items():
                address = code.at_channels(f"grad_features + {edge.sender} + {spec.feature_columns(source)[a]}")
                code.add_atomically(address, value, f"{edge.live} & exist")
            _apply_chain_rule(code, edge, geometry_sums)


def _couple(code: Source, spec: ConvolutionSpec, path: Path, coupled: list[Expr]) -> dict[Expr, str]:
    """The path's coupled gradients, which stay in registers for all edges. They are zero in lanes with no channel."""
    inputs = {}
    for c, column in enumerate(spec.message_offsets(path)):
        inputs[grad_message(c)] = code.load(code.at_channels(f"message + {column}"), "exist")
    printer = Printer(code, inputs)
    return {node: printer(node) for node in coupled}


def _apply_chain_rule(code: Source, edge: _Edge, geometry_sums: dict[int, str]) -> None:
    """Add to the gradient of the edge's vector, summed over the program's channels.

    Across the edge it is the direction's gradient over the length, and along the edge it is the length's gradient.
    """
    sums = {grad_geometry(index): code.thread_sum(value) for index, value in geometry_sums.items()}
    printer = Printer(code, {**edge.inputs, **sums})
    direction = direction_from_harmonics()
    free = [_INVERSE_LENGTH * part for part in free_gradient(index for index in geometry_sums if index != LENGTH)]
    along = grad_geometry(LENGTH) - total(part * unit for part, unit in zip(free, direction, strict=True))
    x, y, z = (code.row_sum(printer(free[axis] + along * direction[axis])) for axis in range(3))
    code.line("axis = tl.arange(0, 4)[None, :]")  # one addition for all three
    gradient = f"tl.where(axis == 0, {x}, tl.where(axis == 1, {y}, {z}))"
    code.add_atomically(f"grad_vectors + {edge.index} * 3 + axis", gradient, f"{edge.live} & (axis < 3)")
