"""The root-mean-square norm on a tile of rows, forward and reverse. Each takes two passes over a row."""

from collections.abc import Callable

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.ops import norm as formulas
from gpcalc.kernels.signature import ROWS

Loads = dict[Expr, Callable[[], Value]]


def generate_norm(code: Function, _: Target, row_width: int) -> None:
    """It fills `outputs`."""
    inputs = code.array("inputs", ROWS, row_width)
    weights = {formulas.METRIC: code.array("metric", row_width), formulas.GAIN: code.array("gain", row_width)}
    outputs = code.array("outputs", ROWS, row_width)
    with code.loop(0, code.count) as row:
        target = outputs + row * row_width
        columns = _Columns(code, row_width, {formulas.INPUT: inputs + row * row_width} | weights)
        sums = columns.sum({formulas.SUM_OF_SQUARES: formulas.SQUARE})
        columns.store(target, formulas.OUTPUT, sums)


def generate_norm_reverse(code: Function, _: Target, row_width: int) -> None:
    """It fills `grad_inputs`."""
    inputs = code.array("inputs", ROWS, row_width)
    weights = {formulas.METRIC: code.array("metric", row_width), formulas.GAIN: code.array("gain", row_width)}
    grad_outputs = code.array("grad_outputs", ROWS, row_width)
    grad_inputs = code.array("grad_inputs", ROWS, row_width)
    with code.loop(0, code.count) as row:
        target = grad_inputs + row * row_width
        rows = {formulas.INPUT: inputs + row * row_width, formulas.GRAD_OUTPUT: grad_outputs + row * row_width}
        columns = _Columns(code, row_width, rows | weights)
        sums = columns.sum({formulas.SUM_OF_SQUARES: formulas.SQUARE, formulas.SUM_OF_OVERLAPS: formulas.OVERLAP})
        columns.store(target, formulas.GRAD_INPUT, sums)


class _Columns:
    """Passes over the columns of one row. `arrays` says where the values of each symbol begin."""

    def __init__(self, code: Function, row_width: int, arrays: dict[Expr, Pointer]) -> None:
        self._code = code
        self._runs = channel_runs(row_width, code.lanes)
        self._arrays = arrays

    def _loads(self, column: Value, lanes: int) -> Loads:
        """Lanes past the row's end are zero, and so add nothing to a sum."""
        return {node: given(array.load(column, lanes).resize(self._code.lanes)) for node, array in self._arrays.items()}

    def sum(self, terms: dict[Expr, Expr]) -> Loads:
        """Sum each term over the row. The result gives each term's key that sum, and has the row's `FACTOR` too."""
        code = self._code
        sums = {node: Variable(code.zeros()) for node in terms}
        for start, stop, lanes in self._runs:
            with code.loop(start, stop, lanes) as column:
                printer = Printer(code, self._loads(column, lanes))
                for node, running in sums.items():
                    running.set(printer.accumulate(running.get(), terms[node]))
        known = {node: given(code.broadcast(running.get().lane_sum(), code.lanes)) for node, running in sums.items()}
        known[formulas.FACTOR] = given(Printer(code, known)(formulas.FACTOR))
        return known

    def store(self, target: Pointer, formula: Expr, known: Loads) -> None:
        for start, stop, lanes in self._runs:
            with self._code.loop(start, stop, lanes) as column:
                printer = Printer(self._code, self._loads(column, lanes) | known)
                target.store(column, printer(formula).resize(lanes))
