"""A convolution's radial tables as generated kernels read them."""

from collections.abc import Sequence

import numpy as np

from gpcalc.kernels.ops.convolution import ConvolutionSpec, Path
from gpcalc.kernels.tables.spline import Spline
from gpcalc.runtime.alignment import aligned, zeros_on_huge_pages


def paths_from(spec: ConvolutionSpec, source: int) -> list[Path]:
    return [path for path in spec.paths if path.source == source]


def _padded(channels: int, lanes: int) -> int:
    return channels + -channels % lanes


def row_width(spec: ConvolutionSpec, source: int, lanes: int) -> int:
    return len(paths_from(spec, source)) * _padded(spec.inputs[source].channels, lanes)


def controls_width(spec: ConvolutionSpec, lanes: int) -> int:
    """The controls of one row of the table, in all input blocks together."""
    return sum(row_width(spec, source, lanes) for source in range(len(spec.inputs)))


def polynomial_width(order: int) -> int:
    """For each power, an interval has the weights of `order` rows in the value, and of one more in the slope."""
    return 2 * order + 1


def slope_column(order: int, k: int) -> int:
    """Where the weight in the slope of the interval's k-th row is among those. k may be -1."""
    return order + 1 + k


def control_column(spec: ConvolutionSpec, path: Path, k: int, lanes: int) -> int:
    """Where the path's controls start, k rows after the start of a row of its input block."""
    siblings = paths_from(spec, path.source)
    return (k * len(siblings) + siblings.index(path)) * _padded(spec.channels(path), lanes)


class PackedTable:
    """Controls lie as [input block][row][path][channel], so an edge reads contiguous memory.

    The splines' rows and intervals are numbered on from one spline to the next. Row 0 is blank, since a slope may
    read the row before a spline's first.
    """

    def __init__(
        self,
        spec: ConvolutionSpec,
        splines: Sequence[Spline],
        expansion: np.ndarray,  # [the splines' outputs, weights]
        choices: np.ndarray,  # [atomic number, atomic number]: which spline
        dtype: str,
        lanes: int,
    ) -> None:
        self.order = splines[0].basis.shape[1]
        row_starts = np.cumsum([1, *(len(spline.controls) for spline in splines)])
        matrices = [_packed_columns(spec, source, expansion, lanes) for source in range(len(spec.inputs))]
        sizes = [row_starts[-1] * matrix.shape[1] for matrix in matrices]
        controls = zeros_on_huge_pages(sum(sizes), dtype)
        for block, matrix in zip(np.split(controls, np.cumsum(sizes)[:-1]), matrices, strict=True):
            for spline, start in zip(splines, row_starts.tolist(), strict=False):
                values = (spline.controls @ matrix).ravel()
                block[start * matrix.shape[1] :][: len(values)] = values

        # Each spline gets one more interval, which starts at infinity. A grid finer than any interval leaves a
        # choice between two intervals, which one comparison settles.
        polynomials, edges, first_rows, grids, scales = [], [], [], [], []
        intervals = np.cumsum([0, *(len(spline.edges) for spline in splines)])
        for spline, start, first_interval in zip(splines, row_starts, intervals, strict=False):
            spacing = 0.99 * np.diff(spline.edges).min()
            cells = np.arange(int(spline.edges[-1] / spacing) + 1) * spacing
            grids.append(np.searchsorted(spline.edges[:-1], cells, side="right") - 1 + first_interval)
            scales.append([1 / spacing, len(cells) - 1])
            edges.append(np.append(spline.edges[:-1], np.inf))
            polynomials.append(
                np.pad(np.concatenate([spline.basis, spline.wide_slope_basis], axis=2), [(0, 1), (0, 0), (0, 0)])
            )
            first_rows.append(np.append(spline.first_rows + start, 0))
        grid_starts = np.cumsum([0, *map(len, grids)])[:-1]
        self.arrays = {  # by the names of the kernels' arguments
            "controls": controls.reshape(row_starts[-1], -1),
            "polynomials": _aligned_copy(np.concatenate(polynomials), dtype),
            "knots": _aligned_copy(np.concatenate(edges), dtype),
            "scales": _aligned_copy(np.array(scales), dtype),
            "grids": _aligned_copy(np.concatenate(grids), "int32"),
            "first_rows": _aligned_copy(np.concatenate(first_rows), "int32"),
            "grid_starts": _aligned_copy(grid_starts, "int32"),
            "choices": _aligned_copy(choices, "int32"),
        }
        self.nbytes = sum(array.nbytes for array in self.arrays.values())


def _aligned_copy(values: np.ndarray, dtype: str) -> np.ndarray:
    return aligned(values, dtype).reshape(values.shape)


def _packed_columns(spec: ConvolutionSpec, source: int, matrix: np.ndarray, lanes: int) -> np.ndarray:
    channels = spec.inputs[source].channels
    starts = np.array([spec.weight_offset(path) for path in paths_from(spec, source)], int)
    columns = np.pad(matrix[:, starts[:, None] + np.arange(channels)], [(0, 0), (0, 0), (0, -channels % lanes)])
    return columns.reshape(len(matrix), len(starts) * _padded(channels, lanes))
