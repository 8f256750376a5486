"""The matrix products of a row program, on a chunk of rows in scratch memory.

A matrix is cut into *panels* of a few vectors of columns, and lies as [panel][depth][column]. The kernel takes one
panel and a block of rows at a time, and keeps all their sums in registers while it runs down the panel. A layer's
matrices are larger than a core's own caches, so each panel is fetched while the one before it is at work.
"""

import math
from typing import NamedTuple

import numpy as np

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable, channel_runs
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.programs.stages import Blend, Product

CHUNK = 48  # rows, which share one pass over the weights; with more, their fields outgrow the second cache
_BLOCK = 6  # rows
_UNROLLED = 4  # steps down the panel in one turn of the innermost loop
_STEPS_AHEAD = 4  # so early the panel's weights are fetched into the first cache


class Rows(NamedTuple):
    """A span of a scratch field."""

    first: Pointer
    stride: int  # reals from row to row


class Weights(NamedTuple):
    panels: Pointer
    bias: Pointer | None
    next_panels: Pointer  # those of the product that follows


def _panel_width(target: Target, dtype: str) -> int:
    """A block's sums fill three quarters of the registers."""
    vectors = 4 if target.roomy else 2
    return vectors * target.vector_bytes // np.dtype(dtype).itemsize


def panels_shape(depth: int, columns: int, target: Target, dtype: str) -> tuple[int, int, int]:
    panel_width = _panel_width(target, dtype)
    return math.ceil(columns / panel_width), depth, panel_width


def cut_into_panels(matrix: np.ndarray, panels: np.ndarray) -> None:
    """Fill `panels`, which is zero and has `panels_shape`, from [depth, columns]."""
    panel_width = panels.shape[2]
    for index, panel in enumerate(panels):
        columns = matrix[:, index * panel_width : (index + 1) * panel_width]
        panel[:, : columns.shape[1]] = columns


def write_product(
    code: Function, cpu: Target, product: Product, source: Rows, target: Rows, weights: Weights, count: Value
) -> None:
    """It takes whole blocks of rows. What the rows past `count` hold does not matter, but they must exist."""
    panel_width = _panel_width(cpu, code.dtype)
    panel_size = product.depth * panel_width
    for start, stop, columns in channel_runs(product.columns, panel_width):
        with code.loop(start, stop, panel_width) as column:
            panel = weights.panels + column * product.depth
            bias = None if weights.bias is None else weights.bias + column
            is_last = column + panel_width + 1 > product.columns
            upcoming = Variable(is_last.select(weights.next_panels.address, (panel + panel_size).address))
            with code.loop(0, product.lines) as line, code.loop(0, count, _BLOCK) as row:
                inputs = source.first + (row * source.stride + line * product.depth)
                outputs = target.first + (row * target.stride + line * product.columns + column)
                sums = _first_sums(code, Rows(outputs, target.stride), columns, bias, product.adds)
                _add_products(code, sums, Rows(inputs, source.stride), panel, panel_width, product.depth, upcoming)
                for index, row_sums in enumerate(sums):
                    for first, running in zip(range(0, columns, code.lanes), row_sums, strict=True):
                        lanes = min(code.lanes, columns - first)
                        outputs.store(index * target.stride + first, running.get().resize(lanes))


def _first_sums(code: Function, outputs: Rows, columns: int, bias: Pointer | None, adds: bool) -> list[list[Variable]]:
    """[row][vector]. They start from the bias, and from the outputs if the product adds to those."""
    sums = []
    for row in range(_BLOCK):
        row_outputs = outputs.first + row * outputs.stride
        row_sums = []
        for first in range(0, columns, code.lanes):
            lanes = min(code.lanes, columns - first)
            value = code.zeros() if bias is None else bias.load(first, lanes).resize(code.lanes)
            if adds:
                value = value + row_outputs.load(first, lanes).resize(code.lanes)
            row_sums.append(Variable(value))
        sums.append(row_sums)
    return sums


def _add_products(
    code: Function,
    sums: list[list[Variable]],
    inputs: Rows,
    panel: Pointer,
    panel_width: int,
    depth: int,
    upcoming: Variable,
) -> None:
    """Run down the panel. Each turn also asks for a little more of the next panel, from the address `upcoming` on."""
    share = _UNROLLED * panel_width * code.real_bytes * _BLOCK // CHUNK  # bytes; a whole chunk then asks for all of it
    for start, stop, steps in channel_runs(depth, _UNROLLED):
        with code.loop(start, stop, steps) as first_step:
            code.pointer_at(upcoming.get(), "i8").prefetch(share, level=2)
            upcoming.set(upcoming.get() + share)
            first_weights = panel + first_step * panel_width
            first_inputs = inputs.first + first_step
            for step in range(steps):
                weights = first_weights + step * panel_width
                (weights + _STEPS_AHEAD * panel_width).prefetch(panel_width)
                factors = [weights.load(vector * code.lanes, code.lanes) for vector in range(len(sums[0]))]
                for row, row_sums in enumerate(sums):
                    value = code.broadcast(first_inputs.load(row * inputs.stride + step), code.lanes)
                    for factor, running in zip(factors, row_sums, strict=True):
                        running.set(code.fma(value, factor, running.get()))


def write_blend(code: Function, blend: Blend, source: Rows, target: Rows, matrix: Pointer, count: Value) -> None:
    """`matrix` is [the target's components, the source's components]."""
    channels = blend.channels
    components = blend.source.width // channels
    with code.loop(0, count) as row, code.loop(0, blend.target.width // channels) as component:
        inputs = source.first + row * source.stride
        outputs = target.first + (row * target.stride + component * channels)
        factors = matrix + component * components
        for start, stop, lanes in channel_runs(channels, 4 * code.lanes):  # four sums at once hide their latency
            with code.loop(start, stop, lanes) as channel:
                running = Variable(outputs.load(channel, lanes) if blend.adds else code.constant(0, code.real, lanes))
                with code.loop(0, components) as index:
                    values = inputs.load(index * channels + channel, lanes)
                    running.set(code.fma(values, factors.load(index), running.get()))
                outputs.store(channel, running.get())
