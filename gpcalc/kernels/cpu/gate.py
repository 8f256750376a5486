"""The gated nonlinearity on a tile of rows, forward and reverse. Channels are the lanes."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.gate import GateSpec
from gpcalc.kernels.signature import ROWS


def generate_gate(code: Function, _: Target, spec: GateSpec) -> None:
    """It fills `outputs`."""
    inputs = code.array("inputs", ROWS, width(spec.inputs))
    outputs = code.array("outputs", ROWS, width(spec.outputs))
    with code.loop(0, code.count) as row:
        for group, columns in enumerate(spec.columns):
            for start, stop, lanes in channel_runs(spec.outputs[group].channels, code.lanes):
                with code.loop(start, stop, lanes) as channel:
                    source = inputs + (row * width(spec.inputs) + channel)
                    target = outputs + (row * width(spec.outputs) + channel)
                    printer = Printer(code, _loads("input", source, columns.inputs, lanes))
                    for column, output in zip(columns.outputs, spec.forward(group), strict=True):
                        target.store(column, printer(output).resize(lanes))


def generate_gate_reverse(code: Function, _: Target, spec: GateSpec) -> None:
    """It fills `grad_inputs`."""
    inputs = code.array("inputs", ROWS, width(spec.inputs))
    grad_outputs = code.array("grad_outputs", ROWS, width(spec.outputs))
    grad_inputs = code.array("grad_inputs", ROWS, width(spec.inputs))
    with code.loop(0, code.count) as row:
        for group, columns in enumerate(spec.columns):
            for start, stop, lanes in channel_runs(spec.outputs[group].channels, code.lanes):
                with code.loop(start, stop, lanes) as channel:
                    in_inputs = row * width(spec.inputs) + channel
                    in_outputs = row * width(spec.outputs) + channel
                    loads = _loads("input", inputs + in_inputs, columns.inputs, lanes)
                    loads |= _loads("grad output", grad_outputs + in_outputs, columns.outputs, lanes)
                    printer = Printer(code, loads)
                    target = grad_inputs + in_inputs
                    for column, grad_input in zip(columns.inputs, spec.reverse(group), strict=True):
                        target.store(column, printer(grad_input).resize(lanes))


def _loads(kind: str, row: Pointer, columns: list[int], lanes: int) -> dict[Expr, Callable[[], Value]]:
    """A printer's inputs: one symbol of this kind for each column."""

    def load(column: int) -> Value:
        return row.load(column, lanes).resize(row.code.lanes)

    return {symbol(kind, index): partial(load, column) for index, column in enumerate(columns)}
