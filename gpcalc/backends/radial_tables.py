"""A radial network as splines: one, or where it depends on the elements, one for each length scale present."""

import contextlib
import copy
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import torch

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.cpu.target import host_target
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.kernels.tables.packed import PackedTable
from gpcalc.kernels.tables.slopes import uses_earlier_row, with_corrected_slopes
from gpcalc.kernels.tables.spline import Spline, TooRough, tabulate
from gpcalc.nn.equivariant.radial import RadialNetwork

_ORDERS = {"float32": (4, 6, 8), "float64": (6, 8, 10)}  # a higher one needs fewer rows, and more time per edge
_TOLERANCES = {"float32": 3e-5, "float64": 1e-7}  # the relative error per Å of the slope, before its correction
_TYPICAL_BOND = 2.2  # Å; further out, float32's tolerance tightens
_MOST_TABLES = 64  # element sets whose tables are kept
_MOST_SPLINES = 300  # kept, at about 0.2 MB each; the scales of 89 elements are fewer
_SAMPLES = 3  # scales from which the size of all tables is foretold


class TableLimits(NamedTuple):
    budget: float = math.inf  # bytes; the lowest order is used whose tables are expected to fit
    strictness: float = 1.0  # divides the tolerance in float64; in float32, rounding outweighs the tables' error


class RadialTables:
    def __init__(self, spec: ConvolutionSpec, radial: RadialNetwork, limits: TableLimits, lanes: int = 0) -> None:
        """Channels are padded to `lanes`, by default those of the CPU's vectors."""
        self._spec, self._limits = spec, limits
        self.dtype, self._itemsize = dtype_name(radial.frequencies.dtype), radial.frequencies.element_size()
        self.lanes, self.least_order = lanes or host_target().vector_bytes // self._itemsize, _ORDERS[self.dtype][0]
        self._exact = copy.deepcopy(radial).cpu().double().requires_grad_(False)
        # Weights are far more than hidden values. In an orthonormal basis of their span, errors have the same size.
        left, sizes, right = torch.linalg.svd(self._exact.perceptron.matrices[-1], full_matrices=False)
        self._reduction, self._expansion = left * sizes, right.numpy()
        # The most recently used come last.
        self._splines: dict[tuple[int, float], Spline | TooRough] = {}
        self._tables: dict[tuple[int, ...], PackedTable] = {}

    def table(self, elements: Collection[int]) -> PackedTable:
        """It depends on `elements` alone, never on those seen earlier, so every rank and every restart agree."""
        wanted = tuple(sorted(elements)) if self._exact.transform else ()
        table = self._tables.pop(wanted) if wanted in self._tables else self._build(torch.tensor(wanted).long())
        self._tables[wanted] = table
        return table

    def _build(self, numbers: torch.Tensor) -> PackedTable:
        scales, choices = [1.0], np.zeros((ATOMIC_NUMBERS, ATOMIC_NUMBERS), np.int32)
        if self._exact.transform and len(numbers):
            by_pair = self._exact.transform.scales(numbers[:, None], numbers).numpy()
            # Radii are round numbers, so many pairs share a scale, up to the rounding of a float32 file.
            _, firsts, inverse = np.unique(by_pair.round(6), return_index=True, return_inverse=True)
            scales = by_pair.ravel()[firsts].tolist()
            choices[np.ix_(numbers.numpy(), numbers.numpy())] = inverse.reshape(by_pair.shape)

        splines = self._fit(scales)
        self._make_room(self._packed_bytes(splines))
        return PackedTable(self._spec, splines, self._expansion, choices, self.dtype, self.lanes)

    def _packed_bytes(self, splines: Sequence[Spline]) -> int:
        return sum(len(spline.controls) for spline in splines) * self._expansion.shape[1] * self._itemsize

    def _fit(self, scales: list[float]) -> list[Spline]:
        """Of the lowest order that follows the function, in tables that are expected to fit the budget."""
        samples = [scales[(2 * n + 1) * len(scales) // (2 * _SAMPLES)] for n in range(_SAMPLES)]
        *lower_orders, highest = _ORDERS[self.dtype]
        for order in lower_orders:
            with contextlib.suppress(TooRough):
                expected = self._packed_bytes([self._spline(order, scale) for scale in samples]) / _SAMPLES
                if len(scales) == 1 or len(scales) * expected <= self._limits.budget:
                    return [self._spline(order, scale) for scale in scales]
        return [self._spline(highest, scale) for scale in scales]

    def _make_room(self, needed: int) -> None:
        """Earlier element sets keep their tables as long as all fit the budget together."""
        while self._tables and (
            len(self._tables) >= _MOST_TABLES
            or needed + sum(table.nbytes for table in self._tables.values()) > self._limits.budget
        ):
            del self._tables[next(iter(self._tables))]
        while len(self._splines) > _MOST_SPLINES:
            del self._splines[next(iter(self._splines))]

    def _spline(self, order: int, scale: float) -> Spline:
        key = order, scale
        found = self._splines[key] = self._splines.pop(key) if key in self._splines else self._tabulate(order, scale)
        if isinstance(found, TooRough):
            raise TooRough(*found.args)
        return found

    def _tabulate(self, order: int, scale: float) -> Spline | TooRough:
        def reduced(distances: np.ndarray) -> np.ndarray:
            return (self._exact.hidden(torch.from_numpy(distances), scale) @ self._reduction).numpy()

        def tolerance(distances: np.ndarray) -> np.ndarray:
            if self.dtype == "float64":
                return np.full_like(distances, _TOLERANCES["float64"] / self._limits.strictness)
            # An atom's neighbours at a distance grow with its square, and in a crystal their errors add up.
            return _TOLERANCES["float32"] * np.minimum((_TYPICAL_BOND / distances) ** 2, 1)

        envelope = self._exact.envelope
        try:
            spline = tabulate(reduced, envelope.cutoff, envelope.kinks, order, tolerance)
        except TooRough as failure:  # it took the longest of all, so it is remembered too
            return failure.with_traceback(None)
        return with_corrected_slopes(spline, reduced) if uses_earlier_row(self.dtype) else spline
