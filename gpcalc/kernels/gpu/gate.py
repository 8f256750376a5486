"""The gated nonlinearity on a tile of rows, forward and reverse. Channels are the lanes."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.gate import GateSpec
from gpcalc.kernels.signature import ROWS


def generate_gate(module: Module, spec: GateSpec) -> None:
    """It fills `outputs`."""
    code = _begin(module, spec)
    code.array("outputs", ROWS, width(spec.outputs))
    for group, columns in enumerate(spec.columns):
        in_inputs, in_outputs, mask = _group(code, spec, group)
        printer = Printer(code, _loads(code, "input", f"inputs + {in_inputs}", columns.inputs))
        for column, output in zip(columns.outputs, spec.forward(group), strict=True):
            code.store(f"outputs + {in_outputs} + {column}", printer(output), mask)


def generate_gate_reverse(module: Module, spec: GateSpec) -> None:
    """It fills `grad_inputs`."""
    code = _begin(module, spec)
    code.array("grad_outputs", ROWS, width(spec.outputs))
    code.array("grad_inputs", ROWS, width(spec.inputs))
    for group, columns in enumerate(spec.columns):
        in_inputs, in_outputs, mask = _group(code, spec, group)
        loads = _loads(code, "input", f"inputs + {in_inputs}", columns.inputs)
        loads |= _loads(code, "grad output", f"grad_outputs + {in_outputs}", columns.outputs)
        printer = Printer(code, loads)
        for column, grad_input in zip(columns.inputs, spec.reverse(group), strict=True):
            code.store(f"grad_inputs + {in_inputs} + {column}", printer(grad_input), mask)


def _begin(module: Module, spec: GateSpec) -> Source:
    """One kernel takes all groups, so a row has as many programs as its widest group needs."""
    code = module.kernel()
    code.array("inputs", ROWS, width(spec.inputs))
    most_channels = max(block.channels for block in spec.outputs)
    code.tile(most_channels)
    code.channels(most_channels)
    return code


def _group(code: Source, spec: GateSpec, group: int) -> tuple[str, str, str]:
    """Each lane's offset in the inputs and in the outputs, and whether the group has that lane's channel."""
    channels = spec.outputs[group].channels
    own_channel = code.let(f"tl.minimum(channel, {channels - 1})")
    in_inputs = code.let(f"row * {width(spec.inputs)} + {own_channel}")
    in_outputs = code.let(f"row * {width(spec.outputs)} + {own_channel}")
    return in_inputs, in_outputs, code.let(f"present & exist & (channel < {channels})")


def _loads(code: Source, kind: str, first: str, columns: list[int]) -> dict[Expr, Callable[[], str]]:
    """A printer's inputs: one symbol of this kind for each column."""
    return {symbol(kind, index): partial(code.load, f"{first} + {column}") for index, column in enumerate(columns)}
