"""The root-mean-square norm on a tile of rows, forward and reverse."""

from collections.abc import Callable, Iterator

from gpcalc.kernels.cpu.builder import Function, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.ops import norm as formulas
from gpcalc.kernels.signature import ROWS


def generate_norm(code: Function, _: Target, row_width: int, reverse: bool) -> None:
    """The forward kernel fills `outputs`, and the reverse one `grad_inputs`."""
    inputs = code.array("inputs", ROWS, row_width)
    metric = code.array("metric", row_width)
    gain = code.array("gain", row_width)
    grad_outputs = code.array("grad_outputs", ROWS, row_width) if reverse else None
    results = code.array("grad_inputs" if reverse else "outputs", ROWS, row_width)
    with code.loop(0, code.count) as row:
        result = results + row * row_width
        arrays = {formulas.INPUT: inputs + row * row_width, formulas.METRIC: metric, formulas.GAIN: gain}
        if grad_outputs is not None:
            arrays[formulas.ADJOINT] = grad_outputs + row * row_width

        def columns(known: dict[Expr, Callable[[], Value]]) -> Iterator[tuple[Printer, Value, int]]:
            for start, stop, lanes in channel_runs(row_width, code.lanes):
                with code.loop(start, stop, lanes) as at:
                    loads = {node: given(array.load(at, lanes).resize(code.lanes)) for node, array in arrays.items()}
                    yield Printer(code, loads | known), at, lanes

        terms = {formulas.SQUARES: formulas.SQUARE} | ({formulas.OVERLAPS: formulas.OVERLAP} if reverse else {})
        sums = {node: Variable(code.zeros()) for node in terms}
        for printer, *_unused in columns({}):
            for node, running in sums.items():
                running.set(printer.accumulate(running.get(), terms[node]))
        known = {node: given(code.broadcast(running.get().lane_sum(), code.lanes)) for node, running in sums.items()}
        known[formulas.FACTOR] = given(Printer(code, known)(formulas.FACTOR))
        for printer, at, lanes in columns(known):
            result.store(at, printer(formulas.BY_INPUT if reverse else formulas.OUTPUT).resize(lanes))
