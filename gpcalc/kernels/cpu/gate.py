"""The gated nonlinearity on a tile of rows, forward and reverse."""

from functools import partial

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.gate import GateSpec


def generate_gate(code: Function, _: Target, spec: GateSpec, reverse: bool) -> None:
    """Forward: (rows, inputs, outputs). Reverse: (rows, inputs, dE/d outputs, dE/d inputs)."""
    rows = code.integer_argument()
    inputs, outputs = code.pointer_argument(), code.pointer_argument()
    gradients = code.pointer_argument() if reverse else inputs

    def load(row: Pointer, column: int, lanes: int) -> Value:
        return row.load(column, lanes).resize(code.lanes)

    with code.loop(0, rows) as row:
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
