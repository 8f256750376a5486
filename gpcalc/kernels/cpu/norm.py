"""The root-mean-square norm on a tile of rows, forward and reverse."""

from collections.abc import Callable, Iterator

from gpcalc.kernels.cpu.builder import Function, Value, Variable, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr
from gpcalc.kernels.ops import norm as formulas


def generate_norm(code: Function, _: Target, row_width: int, reverse: bool) -> None:
    """(rows, inputs, metric, gain, results). In reverse the results hold dE/d outputs, and become dE/d inputs."""
    rows = code.integer_argument()
    inputs, metric, gain, results = (code.pointer_argument() for _ in range(4))
    with code.loop(0, rows) as row:
        result = results + row * row_width
        arrays = {formulas.INPUT: inputs + row * row_width, formulas.METRIC: metric, formulas.GAIN: gain}
        arrays |= {formulas.ADJOINT: result} if reverse else {}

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
