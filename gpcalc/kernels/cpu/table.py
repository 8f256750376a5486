"""The code that finds a distance in a convolution's radial tables."""

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.cpu.builder import Function, Pointer, Value
from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.tables.packed import control_column, controls_width, polynomial_width, row_width


class TableReader:
    """The generated side of `PackedTable`. Making one declares the kernel arguments."""

    def __init__(self, code: Function, spec: ConvolutionSpec, order: int) -> None:
        self._code, self._spec, self._order = code, spec, order
        self._rows = code.size("table_rows")
        self._controls = code.array("controls", "table_rows", controls_width(spec, code.lanes))
        self._polynomials = code.array("polynomials", "intervals", order, polynomial_width(order))
        self._knots = code.array("knots", "intervals")
        self._scales = code.array("scales", "splines", 2)
        self._grids = code.array("grids", "cells", dtype="int32")
        self._first_rows = code.array("first_rows", "intervals", dtype="int32")
        self._grid_starts = code.array("grid_starts", "splines", dtype="int32")
        self._choices = code.array("choices", ATOMIC_NUMBERS, ATOMIC_NUMBERS, dtype="int32")

    def interval(self, distance: Value, receiver_number: Value, sender_number: Value) -> Value:
        """The one that holds `distance`, in the spline of that pair of elements."""
        spline = self._choices.load(receiver_number * ATOMIC_NUMBERS + sender_number)
        cell = (distance * self._scales.load(spline * 2)).at_most(self._scales.load(spline * 2 + 1)).to("i32")
        interval = self._grids.load(self._grid_starts.load(spline) + cell).to("i64")
        return interval + (distance > self._knots.load(interval + 1)).to("i64")

    def rows_at(self, distance: Value, interval: Value, count: int) -> tuple[Value, Value]:
        """The first row that matters at `distance`, and the first `count` of the rows' weights."""
        code, order, stride = self._code, self._order, polynomial_width(self._order)
        offset = distance - self._knots.load(interval)
        polynomial = self._polynomials + interval * (order * stride)
        weights = polynomial.load((order - 1) * stride, count)
        for power in reversed(range(order - 1)):
            weights = code.fma(weights, offset, polynomial.load(power * stride, count))
        return self._first_rows.load(interval), weights

    def window(self, source: int, row: Value) -> Pointer:
        """Where `row` starts for an input block."""
        before = sum(self._row_width(earlier) for earlier in range(source))
        return self._controls + self._rows * before + row * self._row_width(source)

    def control(self, window: Pointer, path: Path, k: int) -> Value:
        """A vector of the path's controls in the k-th row from `window`."""
        return window.load(control_column(self._spec, path, k, self._code.lanes), self._code.lanes, volatile=True)

    def _row_width(self, source: int) -> int:
        return row_width(self._spec, source, self._code.lanes)
