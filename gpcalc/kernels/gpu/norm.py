"""The root-mean-square norm on a tile of rows, forward and reverse. Columns are the lanes, and pass twice."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpcalc.kernels.expression import Expr
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.ops import norm as formulas
from gpcalc.kernels.signature import ROWS


def generate_norm(module: Module, row_width: int) -> None:
    """It fills `outputs`."""
    columns = _Columns(module.kernel(), row_width, {formulas.INPUT: "inputs"}, target="outputs")
    sums = columns.sum({formulas.SUM_OF_SQUARES: formulas.SQUARE})
    columns.store(formulas.OUTPUT, sums)


def generate_norm_reverse(module: Module, row_width: int) -> None:
    """It fills `grad_inputs`."""
    sources = {formulas.INPUT: "inputs", formulas.GRAD_OUTPUT: "grad_outputs"}
    columns = _Columns(module.kernel(), row_width, sources, target="grad_inputs")
    sums = columns.sum({formulas.SUM_OF_SQUARES: formulas.SQUARE, formulas.SUM_OF_OVERLAPS: formulas.OVERLAP})
    columns.store(formulas.GRAD_INPUT, sums)


class _Columns:
    """Declares the arguments, and passes over the columns. `sources` names the array of rows behind each symbol."""

    def __init__(self, code: Source, row_width: int, sources: dict[Expr, str], target: str) -> None:
        self._code = code
        self._row_width = row_width
        for name in [*sources.values(), target]:
            code.array(name, ROWS, row_width)
        code.array("metric", row_width)
        code.array("gain", row_width)
        code.tile(row_width)
        self._target = code.let(f"{target} + row * {row_width}")
        self._firsts = {node: code.let(f"{name} + row * {row_width}") for node, name in sources.items()}
        self._firsts |= {formulas.METRIC: "metric", formulas.GAIN: "gain"}

    @contextmanager
    def _pass(self, known: dict[Expr, str]) -> Iterator[Printer]:
        """In the source it defines `column`. Columns that do not `exist` are zero, and so add nothing to a sum."""
        code = self._code
        with code.loop(0, self._row_width, code.lanes) as step:
            code.line(f"column = {step} + lane")
            code.line(f"exist = column < {self._row_width}")
            loads = {node: code.load(f"{first} + column", "exist") for node, first in self._firsts.items()}
            yield Printer(code, loads | known)

    def sum(self, terms: dict[Expr, Expr]) -> dict[Expr, str]:
        """Sum each term over the row. The result gives each term's key that sum, and has the row's `FACTOR` too."""
        code = self._code
        sums = {node: code.zeros() for node in terms}
        with self._pass(known={}) as printer:
            for node, running in sums.items():
                code.line(f"{running} += {printer(terms[node])}")
        known = {node: code.row_sum(running) for node, running in sums.items()}
        return known | {formulas.FACTOR: Printer(code, known)(formulas.FACTOR)}

    def store(self, formula: Expr, known: dict[Expr, str]) -> None:
        with self._pass(known) as printer:
            self._code.store(f"{self._target} + column", printer(formula), "present & exist")
