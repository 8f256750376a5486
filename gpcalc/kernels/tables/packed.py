"""A convolution's radial tables, laid out for generated kernels. `ops/spline.py` describes how they are read.

A table holds one or more splines. Their rows of controls, and their intervals, are numbered on from one spline to the
next. These are its arrays, under the names of the kernels' arguments:

    controls     [input block][row][path][channel]. An edge reads a few consecutive rows of one block, which are
                 contiguous. Row 0 is blank, since a slope may read the row before a spline's first.
    knots        [interval]: the distance at which it begins. Each spline ends with one that begins at infinity.
    first_rows   [interval]: the first row of controls that matters in it.
    polynomials  [interval][power][column]: the coefficients of the bases, with the columns of `polynomial_width`.
    grids        [cell]: for the cells of each spline's even grid, the interval in which the cell begins.
    grid_starts  [spline]: its first cell in `grids`.
    grid_scales  [spline][2]: its cells per Å, and its last cell.
    choices      [atomic number][atomic number]: the spline of each pair of elements.
"""

from collections.abc import Sequence

import numpy as np

from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.tables.spline import Spline
from gpcalc.runtime.alignment import aligned, zeros_on_huge_pages

_CELL_SHARE = 0.99  # of the shortest interval, so that no cell holds two knots


def _padded(channels: int, lanes: int) -> int:
    """Rounded up to whole vectors."""
    return channels + -channels % lanes


def row_width(spec: ConvolutionSpec, source: int, lanes: int) -> int:
    """The controls in one row of one input block."""
    return len(spec.paths_from(source)) * _padded(spec.inputs[source].channels, lanes)


def width_before(spec: ConvolutionSpec, source: int, lanes: int) -> int:
    """The controls in one row of all earlier input blocks. Times the table's rows, it is where this block begins."""
    return sum(row_width(spec, earlier, lanes) for earlier in range(source))


def controls_width(spec: ConvolutionSpec, lanes: int) -> int:
    """The controls in one row of all input blocks together."""
    return width_before(spec, len(spec.inputs), lanes)


def control_column(spec: ConvolutionSpec, path: Path, k: int, lanes: int) -> int:
    """Where the path's controls start, k rows after the start of a row of its input block."""
    siblings = spec.paths_from(path.source)
    return (k * len(siblings) + siblings.index(path)) * _padded(spec.channels(path), lanes)


def polynomial_width(order: int) -> int:
    """The columns of `polynomials`: basis[k] from k = 0, and then slope_basis[k] from k = -1, both up to `order`."""
    return 2 * order + 1


def slope_column(order: int, k: int) -> int:
    """Where slope_basis[k] is among those columns."""
    return order + 1 + k


class PackedTable:
    """The arrays that are listed at the top of this file."""

    def __init__(
        self,
        spec: ConvolutionSpec,
        splines: Sequence[Spline],
        expansion: np.ndarray,  # [the splines' outputs, the radial network's outputs]
        choices: np.ndarray,
        dtype: str,
        lanes: int,
    ) -> None:
        self.order = splines[0].order
        row_starts = _row_starts(splines)
        controls = _pack_controls(spec, splines, row_starts, expansion, dtype, lanes)
        self.arrays = {"controls": controls, **lookup_arrays(splines, choices, dtype)}
        self.nbytes = sum(array.nbytes for array in self.arrays.values())


def lookup_arrays(splines: Sequence[Spline], choices: np.ndarray, dtype: str) -> dict[str, np.ndarray]:
    """All but the controls."""
    intervals = _pack_intervals(splines, _row_starts(splines), dtype)
    return {"choices": _aligned_copy(choices, "int32"), **intervals, **_pack_grids(splines, dtype)}


def _row_starts(splines: Sequence[Spline]) -> list[int]:
    return np.cumsum([1, *(len(spline.controls) for spline in splines)]).tolist()


def _aligned_copy(values: np.ndarray, dtype: str) -> np.ndarray:
    return aligned(values, dtype).reshape(values.shape)


def _pack_controls(
    spec: ConvolutionSpec,
    splines: Sequence[Spline],
    row_starts: list[int],
    expansion: np.ndarray,
    dtype: str,
    lanes: int,
) -> np.ndarray:
    """Its shape, [rows, controls_width], tells a kernel the number of rows. The layout is by input block."""
    rows = row_starts[-1]
    controls = zeros_on_huge_pages(rows * controls_width(spec, lanes), dtype)
    for source in range(len(spec.inputs)):
        start = rows * width_before(spec, source, lanes)
        columns = row_width(spec, source, lanes)
        block = controls[start : start + rows * columns].reshape(rows, columns)
        matrix = columns_of_block(spec, source, expansion, lanes)
        for spline, first_row in zip(splines, row_starts, strict=False):
            block[first_row : first_row + len(spline.controls)] = spline.controls @ matrix
    return controls.reshape(rows, -1)


def columns_of_block(spec: ConvolutionSpec, source: int, matrix: np.ndarray, lanes: int) -> np.ndarray:
    """The columns of `matrix` that belong to one input block's paths, with each path padded to whole vectors."""
    channels = spec.inputs[source].channels
    starts = np.array([spec.weight_offset(path) for path in spec.paths_from(source)], int)
    columns = matrix[:, starts[:, None] + np.arange(channels)]  # [row, path, channel]
    padded = np.pad(columns, [(0, 0), (0, 0), (0, -channels % lanes)])
    return padded.reshape(len(matrix), row_width(spec, source, lanes))


def _pack_intervals(splines: Sequence[Spline], row_starts: list[int], dtype: str) -> dict[str, np.ndarray]:
    knots = []
    first_rows = []
    polynomials = []
    for spline, first_row in zip(splines, row_starts, strict=False):
        knots.append(np.append(spline.knots[:-1], np.inf))
        first_rows.append(np.append(spline.first_rows + first_row, 0))
        both_bases = np.concatenate([spline.basis, spline.wide_slope_basis], axis=2)
        polynomials.append(np.pad(both_bases, [(0, 1), (0, 0), (0, 0)]))
    return {
        "knots": _aligned_copy(np.concatenate(knots), dtype),
        "first_rows": _aligned_copy(np.concatenate(first_rows), "int32"),
        "polynomials": _aligned_copy(np.concatenate(polynomials), dtype),
    }


def _pack_grids(splines: Sequence[Spline], dtype: str) -> dict[str, np.ndarray]:
    grids = []
    scales = []
    first_interval = 0
    for spline in splines:
        spacing = _CELL_SHARE * np.diff(spline.knots).min()
        cell_starts = np.arange(int(spline.knots[-1] / spacing) + 1) * spacing
        grids.append(np.searchsorted(spline.knots[:-1], cell_starts, side="right") - 1 + first_interval)
        scales.append([1 / spacing, len(cell_starts) - 1])
        first_interval += len(spline.knots)
    return {
        "grids": _aligned_copy(np.concatenate(grids), "int32"),
        "grid_starts": _aligned_copy(np.cumsum([0, *(len(grid) for grid in grids[:-1])]), "int32"),
        "grid_scales": _aligned_copy(np.array(scales), dtype),
    }
