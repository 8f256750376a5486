"""The equivariant linear map on a tile of rows.

It is generated rather than left to BLAS because a row's result is then the same in any tile, on any
thread and rank, and because the blocks of a feature row need no copying into matrices.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.compiler import load_kernel, vector_lanes
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.irreps import SCALAR, offsets, width
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.kernels.signature import ROWS
from gpcalc.runtime.alignment import aligned, aligned_zeros

MOST_ROWS = 192  # in a tile whose matrices depend on the element
_PANEL_VECTORS = 2  # output columns that are summed together, in vectors
_UNROLLED = 4
_ROWS_AHEAD = 8  # a panel outgrows the L1 cache, so its rows are fetched early


@dataclass(frozen=True)
class LinearOptions:
    accumulate: bool = False
    biased: bool = False
    by_element: bool = False


def linear_kernel(
    spec: LinearSpec,
    matrices: Sequence[np.ndarray],  # [inputs, outputs], or with `slots` [elements, inputs, outputs]
    dtype: str,
    accumulate: bool = False,  # add to the outputs
    bias: np.ndarray | None = None,  # of the scalars
    slots: np.ndarray | None = None,  # for each atomic number, which matrix
) -> Kernel:
    """The kernel with its weights bound. `inputs` and `outputs` are left, and with `slots` also `numbers`."""
    panel = _PANEL_VECTORS * vector_lanes(dtype)
    elements = 1 if slots is None else len(matrices[0])
    starts = _weight_starts(spec, panel)
    weights = aligned_zeros(elements * starts[-1], dtype).reshape(elements, starts[-1])
    for start, matrix in zip(starts, matrices, strict=False):
        padded = np.pad(matrix.reshape(elements, *matrix.shape[-2:]), [(0, 0), (0, 0), (0, -matrix.shape[-1] % panel)])
        panels = padded.reshape(*padded.shape[:2], -1, panel).swapaxes(1, 2).reshape(elements, -1)
        weights[:, start : start + panels.shape[1]] = panels
    options = LinearOptions(accumulate, biased=bias is not None, by_element=slots is not None)
    kernel = load_kernel(generate_linear, dtype, spec, options).bind(weights=weights)
    if bias is not None:
        kernel = kernel.bind(bias=aligned(np.pad(bias, (0, panel)), dtype))
    if slots is not None:
        kernel = kernel.bind(slots=aligned(slots, "int64"))
    return kernel


def _weight_starts(spec: LinearSpec, panel: int) -> list[int]:
    """Where each matrix starts, and last their total size. Columns are padded to whole panels."""
    sizes = [spec.inputs[i].channels * -(-spec.outputs[o].channels // panel) * panel for i, o in spec.pairs]
    return np.cumsum([0, *sizes]).tolist()


Addresses = Callable[[Value, int], list[tuple[Pointer, Pointer]]]  # (first row, rows) → their inputs and outputs


def generate_linear(code: Function, target: Target, spec: LinearSpec, options: LinearOptions) -> None:
    linear = _Linear(code, target, spec, options)
    if options.by_element:
        linear.multiply_by_element()
    else:
        linear.multiply(linear.weights, linear.rows, None)
    for o in sorted(set(range(len(spec.outputs))) - {o for _, o in spec.pairs}):
        linear.fill_unfed(o)


class _Linear:
    def __init__(self, code: Function, target: Target, spec: LinearSpec, options: LinearOptions) -> None:
        self.code, self.spec, self.options = code, spec, options
        self.panel = _PANEL_VECTORS * code.lanes
        self.heights = (12, 4, 1) if target.roomy else (6, 2, 1)
        self.rows = code.count
        self.source = code.array("inputs", ROWS, width(spec.inputs))
        self.result = code.array("outputs", ROWS, width(spec.outputs))
        self.weights = code.array("weights", "elements", _weight_starts(spec, self.panel)[-1])
        if options.biased:
            scalars = next(block.channels for block in spec.outputs if block.irrep == SCALAR)
            self.bias = code.array("bias", scalars + self.panel)  # padded, since it is loaded in whole vectors
        if options.by_element:
            code.signature.most_rows = MOST_ROWS
            self.numbers = code.array("numbers", ROWS, dtype="int64")
            self.slots = code.array("slots", "atomic_numbers", dtype="int64")

    def multiply_by_element(self) -> None:
        """At an element's first row, list all its rows and multiply them together."""
        code = self.code
        listed = Pointer(code, code.stack_slot(f"[{MOST_ROWS} x i64]"), "i64")
        with code.loop(0, self.rows) as first:
            number, count = self.numbers.load(first), Variable(code.constant(0, "i64"))
            earlier = Variable(code.constant(0, "i64"))
            with code.loop(0, first) as row:
                earlier.set(earlier.get() + self.numbers.load(row).equals(number).to("i64"))
            with code.when(earlier.get() < 1):
                with code.loop(first, self.rows) as row:
                    listed.store(count.get(), row)
                    count.set(count.get() + self.numbers.load(row).equals(number).to("i64"))
                weights = self.weights + self.slots.load(number) * _weight_starts(self.spec, self.panel)[-1]
                self.multiply(weights, count.get(), listed)

    def multiply(self, weights: Pointer, count: Value, listed: Pointer | None) -> None:
        code, spec = self.code, self.spec
        for (i, o), matrix in zip(spec.pairs, _weight_starts(spec, self.panel), strict=False):
            depth, (channels, irrep) = spec.inputs[i].channels, spec.outputs[o]
            for start, stop, columns in channel_runs(channels, self.panel):
                with code.loop(start, stop, self.panel) as column:
                    bias = self.bias + column if self.options.biased and irrep == SCALAR else None
                    shape = weights + (column * depth + matrix), bias, depth, columns
                    if listed is None:
                        with code.loop(0, irrep.size) as component:
                            self._sweep(count, self._consecutive(i, o, component, column), *shape)
                    else:  # an element may have few rows, so their components fill the registers together
                        self._sweep(count * irrep.size, self._scattered(i, o, listed, column), *shape)

    def _pointers(self, i: int, o: int, row: Value, component: Value, column: Value) -> tuple[Pointer, Pointer]:
        inputs, outputs = self.spec.inputs, self.spec.outputs
        source = self.source + (row * width(inputs) + component * inputs[i].channels + offsets(inputs)[i])
        return source, self.result + (
            row * width(outputs) + component * outputs[o].channels + column + offsets(outputs)[o]
        )

    def _consecutive(self, i: int, o: int, component: Value, column: Value) -> Addresses:
        def addresses(first: Value, height: int) -> list[tuple[Pointer, Pointer]]:
            source, result = self._pointers(i, o, first, component, column)
            return [
                (source + n * width(self.spec.inputs), result + n * width(self.spec.outputs)) for n in range(height)
            ]

        return addresses

    def _scattered(self, i: int, o: int, listed: Pointer, column: Value) -> Addresses:
        def addresses(first: Value, height: int) -> list[tuple[Pointer, Pointer]]:
            size, places = self.spec.inputs[i].irrep.size, [first + n for n in range(height)]
            return [self._pointers(i, o, listed.load(place // size), place % size, column) for place in places]

        return addresses

    def _sweep(
        self, count: Value, addresses: Addresses, weights: Pointer, bias: Pointer | None, depth: int, columns: int
    ) -> None:
        """[count, depth] × [depth, columns], in blocks of rows whose sums stay in registers."""
        code, starts = self.code, range(0, columns, self.code.lanes)
        done = code.constant(0, "i64")
        for height in self.heights:
            last = count - (count - done) % height
            with code.loop(done, last, height) as first:
                rows = addresses(first, height)
                initial = {start: code.zeros() if bias is None else bias.load(start, code.lanes) for start in starts}
                sums = {(row, start): Variable(initial[start]) for row in range(height) for start in starts}
                for _, outputs in rows:
                    outputs.prefetch(columns)
                for begin, end, unrolled in channel_runs(depth, _UNROLLED if height == self.heights[0] else 1):
                    with code.loop(begin, end, unrolled) as k:
                        for n in range(unrolled):
                            self._add_products(
                                sums, [row + k + n for row, _ in rows], weights + k * self.panel + n * self.panel
                            )
                for (row, start), running in sums.items():
                    write = rows[row][1].add if self.options.accumulate else rows[row][1].store
                    write(start, running.get().resize(min(code.lanes, columns - start)))
            done = last

    def _add_products(self, sums: dict[tuple[int, int], Variable], inputs: list[Pointer], weights: Pointer) -> None:
        """One input of each row, times one row of a panel."""
        code = self.code
        (weights + _ROWS_AHEAD * self.panel).prefetch(self.panel)
        factors = {start: weights.load(start, code.lanes) for row, start in sums if row == 0}
        for row, source in enumerate(inputs):
            value = code.broadcast(source.load(0), code.lanes)
            for start, factor in factors.items():
                sums[row, start].set(code.fma(value, factor, sums[row, start].get()))

    def fill_unfed(self, o: int) -> None:
        """An output block that no input matches holds its bias, or zeros."""
        code, outputs = self.code, self.spec.outputs
        biased = self.options.biased and outputs[o].irrep == SCALAR
        for start, stop, lanes in channel_runs(outputs[o].width, code.lanes) * (biased or not self.options.accumulate):
            with code.loop(0, self.rows) as row, code.loop(start, stop, lanes) as column:
                write = self.result.add if self.options.accumulate else self.result.store
                value = self.bias.load(column, lanes) if biased else code.zeros().resize(lanes)
                write(row * width(outputs) + column + offsets(outputs)[o], value)
