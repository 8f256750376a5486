"""A row program as one kernel.

It takes its rows in *chunks*, and runs every stage on one chunk before it begins the next. A chunk's scratch fields
stay in the cache, while the weights stream past them. A row's result does not depend on the chunk that it is in.
"""

from collections.abc import Callable
from functools import partial

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer
from gpcalc.kernels.cpu.product import CHUNK, Rows, Weights, panels_shape, write_blend, write_product
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.programs.scratch import scratch_layout
from gpcalc.kernels.programs.stages import (
    Blend,
    Field,
    Formula,
    Home,
    Matrix,
    Product,
    Program,
    Span,
    fields_read,
    fields_written,
)
from gpcalc.kernels.signature import ROWS, ROWS_AND_ONE
from gpcalc.runtime.alignment import CACHE_LINE


def argument_name(matrix: Matrix) -> str:
    return f"{matrix.name}_transposed" if matrix.transposed else matrix.name


def generate_program(code: Function, target: Target, program: Program) -> None:
    """Its arguments are `scratch`, the weights, the fields that are not scratch, and over edges, the graph's arrays.

    What it writes for a sender goes to the row `sum_rows[edge]`: see `backends/cpu/private_sums.py`.
    """
    _ProgramKernel(code, target, program).write()


def _is_far_away(field: Field) -> bool:
    """Whether its rows are seldom in the core's own caches, and so are worth fetching ahead."""
    return field.home in (Home.ROW, Home.TILE, Home.SENDER, Home.TABLE) and not field.scalars


class _ProgramKernel:
    _first: Value  # the first row of the current chunk
    _count: Value  # of its rows

    def __init__(self, code: Function, target: Target, program: Program) -> None:
        self._code = code
        self._target = target
        self._program = program
        self._layout = scratch_layout(program, CACHE_LINE // code.real_bytes)
        code.signature.need_scratch(CHUNK * self._layout.reals_per_row, per_edge=0)
        self._scratch = code.array("scratch", "scratch_size")
        self._arrays = {name: self._declare(field) for name, field in program.fields.items()}
        self._products = [stage for stage in program.stages if isinstance(stage, Product)]
        self._declare_weights()
        if program.fields_in([Home.TABLE]):
            self._table_rows = code.size("table_rows")
        if program.over_edges:
            self._edge_starts = code.array("edge_starts", ROWS_AND_ONE, dtype="int64")
            self._receiver_numbers = code.array("receiver_numbers", ROWS, dtype="int64")
            self._sender_numbers = code.array("sender_numbers", "edges", dtype="int32")
            self._senders = code.array("senders", "edges", dtype="int32")
            self._sum_rows = code.array("sum_rows", "edges", dtype="int32")
            self._receivers = Pointer(code, code.stack_slot(f"[{CHUNK} x i64]"), "i64")  # of the chunk's edges

    def _declare(self, field: Field) -> Pointer:
        code = self._code
        match field.home:
            case Home.SCRATCH:
                return self._scratch + CHUNK * self._layout.starts[field.name]
            case Home.ROW if self._program.over_edges:
                return code.array(field.name, "edges", field.width)
            case Home.ROW | Home.RECEIVER:
                return code.array(field.name, ROWS, field.width)
            case Home.TILE:
                return code.array(field.name, ROWS, "most_edges", field.width)
            case Home.SENDER:
                return code.array(field.name, f"rows_of_{field.name}", field.width)
            case Home.WEIGHTS:
                return code.array(field.name, field.width)
            case Home.TABLE:
                assert field.rows is not None
                return code.array(field.name, "table_rows", field.width // field.rows.height)
        return code.array(field.name, ATOMIC_NUMBERS, field.width)

    def _declare_weights(self) -> None:
        code = self._code
        for stage in self._program.stages:
            if isinstance(stage, Formula):
                continue
            name = argument_name(stage.matrix)
            if isinstance(stage, Blend):
                components = [span.width // stage.channels for span in (stage.target, stage.source)]
                self._arrays[name] = code.array(name, *components)
                continue
            self._arrays[name] = code.array(name, *panels_shape(stage.depth, stage.columns, self._target, code.dtype))
            if stage.bias is not None:
                self._arrays[stage.bias] = code.array(stage.bias, stage.columns)

    def write(self) -> None:
        code = self._code
        start = code.constant(0, "i64")
        stop = code.count
        receiver = Variable(start)
        if self._program.over_edges:
            start = self._edge_starts.load(0)
            stop = self._edge_starts.load(code.count)
        with code.loop(start, stop, CHUNK) as self._first:
            self._count = (stop - self._first).at_most(CHUNK)
            if self._program.over_edges:
                self._find_receivers(receiver)
            for stage in self._program.stages:
                if isinstance(stage, Formula):
                    self._write_formula(stage)
                elif isinstance(stage, Product):
                    self._write_product(stage)
                else:
                    matrix = self._arrays[argument_name(stage.matrix)]
                    write_blend(code, stage, self._rows(stage.source), self._rows(stage.target), matrix, self._count)

    def _find_receivers(self, receiver: Variable) -> None:
        """`receiver` is that of the edge before the chunk."""
        code = self._code
        with code.loop(0, self._count) as row:
            with code.loop_while(lambda: self._edge_starts.load(receiver.get() + 1) < self._first + row + 1):
                receiver.set(receiver.get() + 1)
            self._receivers.store(row, receiver.get())

    def _rows(self, span: Span) -> Rows:
        return Rows(self._arrays[span.field] + span.start, self._layout.strides[span.field])

    def _write_product(self, product: Product) -> None:
        following = self._products[(self._products.index(product) + 1) % len(self._products)]
        weights = Weights(
            panels=self._arrays[argument_name(product.matrix)],
            bias=None if product.bias is None else self._arrays[product.bias],
            next_panels=self._arrays[argument_name(following.matrix)],
        )
        source = self._rows(product.source)
        target = self._rows(product.target)
        write_product(self._code, self._target, product, source, target, weights, self._count)

    def _row_of(self, field: Field, row: Value) -> Pointer:
        """Where a field's values begin, for one row of the chunk."""
        array = self._arrays[field.name]
        match field.home:
            case Home.WEIGHTS:
                return array
            case Home.SCRATCH:
                return array + row * self._layout.strides[field.name]
            case Home.ROW:
                index = self._first + row
            case Home.TILE:
                index = self._first + row - self._edge_starts.load(0)
            case Home.TABLE:
                return self._in_table(field, row)
            case Home.SENDER:
                indices = self._sum_rows if field.name in self._program.written else self._senders
                index = indices.load(self._first + row).to_index()
            case Home.RECEIVER:
                index = self._receivers.load(row)
            case Home.SENDER_ELEMENT:
                index = self._sender_numbers.load(self._first + row).to_index()
            case Home.RECEIVER_ELEMENT:
                index = self._receiver_numbers.load(self._receivers.load(row))
        return array + index * field.width

    def _in_table(self, field: Field, row: Value) -> Pointer:
        """The rows stay inside the table whatever the program has chosen, NaN included."""
        assert field.rows is not None
        chooser, column, height = field.rows
        chosen = self._row_of(self._program.fields[chooser], row).load(column)
        first = chosen.at_least(0).at_most((self._table_rows - height).to(self._code.real))
        return self._arrays[field.name] + first.to_index() * (field.width // height)

    def _write_formula(self, formula: Formula) -> None:
        code = self._code
        fields = self._program.fields
        with code.loop(0, self._count) as row:
            rows = {name: self._row_of(fields[name], row) for name in fields_read(formula) + fields_written(formula)}
            next_row = (row + 1).at_most(self._count - 1)
            next_rows = {name: self._row_of(fields[name], next_row) for name in rows if _is_far_away(fields[name])}
            totals: dict[Expr, Value] = {}  # of the scalars that it writes
            for start, stop, lanes in channel_runs(formula.channels, code.lanes):
                scalars = [cell for cell in formula.results if fields[cell.kind].scalars]
                sums = {cell: Variable(code.constant(0, code.real, lanes)) for cell in scalars}
                with code.loop(start, stop, lanes) as channel:
                    for cell in [*formula.inputs, *formula.results]:
                        if cell.kind in next_rows:
                            (next_rows[cell.kind] + channel + cell.index).prefetch(1)
                    self._write_channels(formula, rows, channel, lanes, sums)
                for cell, running in sums.items():
                    value = running.get() if lanes == 1 else running.get().lane_sum()
                    totals[cell] = totals[cell] + value if cell in totals else value
            for cell, value in totals.items():
                if cell in formula.added:
                    rows[cell.kind].add(cell.index, value)
                else:
                    rows[cell.kind].store(cell.index, value)

    def _write_channels(
        self, formula: Formula, rows: dict[str, Pointer], channel: Value, lanes: int, sums: dict[Expr, Variable]
    ) -> None:
        """Compute `lanes` channels of one row. What is meant for a scalar is added to its `sums`."""
        code = self._code
        fields = self._program.fields
        at_channel = {name: row + channel for name, row in rows.items()}

        def load(cell: Expr) -> Value:
            if fields[cell.kind].scalars:
                return code.broadcast(rows[cell.kind].load(cell.index), lanes)
            return at_channel[cell.kind].load(cell.index, lanes)

        loads: dict[Expr, Callable[[], Value]] = {cell: partial(load, cell) for cell in formula.inputs}
        printer = Printer(code, loads, lanes)
        for cell, result in formula.results.items():
            if cell in sums:
                sums[cell].set(printer.accumulate(sums[cell].get(), result))
            elif cell in formula.added:
                at_channel[cell.kind].store(cell.index, printer.accumulate(load(cell), result))
            else:
                at_channel[cell.kind].store(cell.index, printer(result))
