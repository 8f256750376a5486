"""The gated nonlinearity on a tile of rows, forward and reverse."""

from functools import partial

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.gate import GateSpec
from gpcalc.kernels.signature import ROWS


def generate_gate(code: Function, _: Target, spec: GateSpec, reverse: bool) -> None:
    """The forward kernel fills `outputs`, and the reverse one `grad_inputs`."""
    inputs = code.array("inputs", ROWS, width(spec.inputs))
    outputs = code.array("grad_outputs" if reverse else "outputs", ROWS, width(spec.outputs))
    gradients = code.array("grad_inputs", ROWS, width(spec.inputs)) if reverse else inputs

    def load(row: Pointer, column: int, lanes: int) -> Value:
        return row.load(column, lanes).resize(code.lanes)

    with code.loop(0, code.count) as row:
        for index, (read, written) in enumerate(spec.columns):
            for start, stop, lanes in channel_runs(spec.outputs[index].channels, code.lanes):
                with code.loop(start, stop, lanes) as channel:
                    wide, narrow = row * width(spec.inputs) + channel, row * width(spec.outputs) + channel
                    source, other = inputs + wide, outputs + narrow
                    loads = {symbol("input", c): partial(load, source, at, lanes) for c, at in enumerate(read)}
                    loads |= {symbol("adjoint", c): partial(load, other, at, lanes) for c, at in enumerate(written)}
                    printer = Printer(code, loads)
                    target, columns = (gradients + wide, read) if reverse else (other, written)
                    results = spec.reverse(index) if reverse else spec.forward(index)
                    for column, result in zip(columns, results, strict=True):
                        target.store(column, printer(result).resize(lanes))
