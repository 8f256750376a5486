"""What both convolution kernels do for each receiver before they visit its edges.

With edges as the SIMD lanes, all that depends on geometry alone goes into scratch memory. Nothing is
kept per edge between kernels; the reverse pass recomputes.
"""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.cpu.builder import Function, Pointer, Value
from gpcalc.kernels.cpu.printer import Printer
from gpcalc.kernels.cpu.table import TableReader
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.convolution import VECTOR, ConvolutionSpec, harmonics
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE
from gpcalc.kernels.tables.packed import polynomial_width, slope_column

L1_BUDGET = 24_000  # bytes of a receiver's coupled adjoints that one sweep over its edges may read


def scratch_values(spec: ConvolutionSpec, order: int, lanes: int) -> tuple[int, int]:
    """An upper bound on the scratch, in reals, that either kernel needs: a fixed part, and one per neighbour."""
    entries = sum(spec.inputs[p.source].irrep.size * max(p.output.size, 2 * p.degree + 1) for p in spec.paths)
    per_edge = 3 + entries + (4 + lanes) * (spec.max_degree + 1) ** 2 + 2 * (order + 5 + len(spec.inputs))
    return lanes * (per_edge + entries + 2 * len(spec.paths)) + L1_BUDGET, per_edge


class ReceiverEdges:
    """The prologue that both kernels share, and the arguments that they both have. The rows are receivers."""

    def __init__(self, code: Function, spec: ConvolutionSpec, order: int, with_slopes: bool) -> None:
        self.code, self.spec, self.order = code, spec, order
        self._weights = polynomial_width(order) if with_slopes else order
        self._first_address = self._weights + self._weights % 2  # addresses are aligned to eight bytes
        self.count = code.count
        self._starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
        self._receiver_numbers = code.array("receiver_numbers", ROWS, dtype="int64")
        self._senders = code.array("senders", "edges", dtype="int32")
        self._sender_numbers = code.array("sender_numbers", "sender_count", dtype="int64")
        self._vectors = code.array("vectors", "edges", 3)
        self._features = code.array("features", "sender_count", width(spec.inputs))
        self._scratch = code.array("scratch", "scratch_values")
        self.table = TableReader(code, spec, order)

    def prepare(self, receiver: Value, sources: list[int], geometry: list[Expr]) -> Pointer:
        """Evaluate `geometry` and fill the records of a receiver's edges. Returns the scratch that is left."""
        code, lanes = self.code, self.code.lanes
        self._slots = {node: slot for slot, node in enumerate(dict.fromkeys(VECTOR + geometry))}
        self._places = ["geometry", "sender", "interval", *sources]
        self._stride = self._first_address + len(self._places) * 8 // code.real_bytes
        self.first = self._starts.load(receiver)
        self.degree = self._starts.load(receiver + 1) - self.first
        padded = (self.degree + (lanes - 1)) & -lanes
        self._records = self._scratch + padded * len(self._slots)

        # An edge's lookups wait for each other. In three short loops, the CPU works on more edges at once.
        self._gather_edges()
        self._find_intervals(self._receiver_numbers.load(receiver))
        self._find_rows(sources)

        with code.loop(0, self.degree, lanes) as edge:
            column = self._scratch + edge * len(self._slots)
            printer = Printer(code, {node: partial(column.load, a * lanes, lanes) for a, node in enumerate(VECTOR)})
            angles = enumerate(harmonics(self.spec.max_degree))
            loads = {symbol("harmonic", index): partial(printer, node) for index, node in angles}
            outer = Printer(code, loads | {node: partial(printer, node) for node in VECTOR})
            for node, slot in list(self._slots.items())[3:]:
                column.store(slot * lanes, outer(node))
        return self._records + padded * self._stride

    def _gather_edges(self) -> None:
        """Each edge's distance goes to the start of its record, until the spline's weights take that place."""
        code, lanes = self.code, self.code.lanes
        with code.loop(0, self.degree) as edge:
            vector = [self._vectors.load((self.first + edge) * 3 + axis) for axis in range(3)]
            column = self._scratch + ((edge & -lanes) * (len(self._slots) - 1) + edge)
            for axis, component in enumerate(vector):
                column.store(axis * lanes, component)
            self._record(edge).store(0, code.call("sqrt", code.dot(vector, vector)))
            features = self._features + self._sender_index(edge) * width(self.spec.inputs)
            self._entry(edge, "geometry").store(0, column.address)
            self._entry(edge, "sender").store(0, features.address)

    def _find_intervals(self, receiver_number: Value) -> None:
        with self.code.loop(0, self.degree) as edge:
            sender_number = self._sender_numbers.load(self._sender_index(edge))
            interval = self.table.interval(self._record(edge).load(0), receiver_number, sender_number)
            self._entry(edge, "interval").store(0, interval)

    def _find_rows(self, sources: list[int]) -> None:
        with self.code.loop(0, self.degree) as edge:
            interval = self._entry(edge, "interval").load(0)
            row, weights = self.table.rows_at(self._record(edge).load(0), interval, self._weights)
            self._record(edge).store(0, weights)
            for source in sources:
                self._entry(edge, source).store(0, self.table.window(source, row.to("i64")).address)

    def _sender_index(self, edge: Value) -> Value:
        return self._senders.load(self.first + edge).to("i64")

    def _record(self, edge: Value) -> Pointer:
        """An edge's spline weights, and then its addresses: the innermost loops have no time to work those out."""
        return self._records + edge * self._stride

    def _entry(self, edge: Value, name: object) -> Pointer:
        addresses = Pointer(self.code, (self._record(edge) + self._first_address).name, "i64")
        return addresses + self._places.index(name)

    def _place(self, edge: Value, name: object) -> Pointer:
        return self.code.pointer_at(self._entry(edge, name).load(0))

    def _spread(self, pointer: Pointer, offset: int) -> Value:
        return self.code.broadcast(pointer.load(offset, volatile=True), self.code.lanes)

    def geometry(self, edge: Value) -> dict[Expr, Callable[[], Value]]:
        column = self._place(edge, "geometry")
        return {node: partial(self._spread, column, slot * self.code.lanes) for node, slot in self._slots.items()}

    def basis(self, edge: Value, k: int) -> Value:
        """The weight of the spline's k-th row in the value."""
        return self._spread(self._record(edge), k)

    def slope_basis(self, edge: Value, k: int) -> Value:
        return self._spread(self._record(edge), slope_column(self.order, k))

    def window(self, edge: Value, source: int) -> Pointer:
        """The first of the table's rows that the edge needs, for an input block."""
        return self._place(edge, source)

    def sender(self, edge: Value) -> Pointer:
        """The sender's row of features."""
        return self._place(edge, "sender")

    def feature_loads(self, row: Pointer, source: int, lanes: int) -> dict[Expr, Callable[[], Value]]:
        def load(column: int) -> Value:
            return row.load(column, lanes, volatile=True).resize(self.code.lanes)

        return {
            symbol("feature", a): partial(load, column) for a, column in enumerate(self.spec.feature_columns(source))
        }


def input_passes(spec: ConvolutionSpec, most_weights: int) -> list[list[int]]:
    """Input blocks, grouped so that one pass over a tile reads a part of the radial table that fits the L2 cache."""
    passes: list[list[int]] = []
    for source in sorted({path.source for path in spec.paths}):
        joined = [*passes[-1], source] if passes else []
        if joined and sum(spec.channels(path) for path in spec.paths if path.source in joined) <= most_weights:
            passes[-1] = joined
        else:
            passes.append([source])
    return passes
