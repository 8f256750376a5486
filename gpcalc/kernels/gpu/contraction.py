"""The symmetric contraction on a tile of atoms. Channels are the lanes."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.expression import Expr, symbol, walk
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec, Part
from gpcalc.kernels.signature import ROWS

_COEFFICIENTS_PER_PIECE = 40

Loads = dict[Expr, Callable[[], str]]


def generate_contraction(module: Module, spec: ContractionSpec) -> None:
    """It adds to `outputs`."""
    for parts in _pieces(spec.forward()):
        code = module.kernel()
        inputs = _begin(code, spec)
        code.array("outputs", ROWS, width(spec.outputs))
        _add_parts(code, spec, parts, inputs, row=f"outputs + row * {width(spec.outputs)}")


def generate_contraction_reverse(module: Module, spec: ContractionSpec) -> None:
    """It adds to `grad_inputs`."""
    for parts in _pieces(spec.reverse()):
        code = module.kernel()
        inputs = _begin(code, spec)
        code.array("grad_outputs", ROWS, width(spec.outputs))
        code.array("grad_inputs", ROWS, width(spec.inputs))
        inputs |= _loads(code, spec, "grad output", "grad_outputs", "row", width(spec.outputs))
        _add_parts(code, spec, parts, inputs, row=f"grad_inputs + row * {width(spec.inputs)}")


def _pieces(parts: list[Part]) -> list[list[Part]]:
    """The parts of each kernel. Once one has read enough coefficients, the next begins where a new one is needed."""
    pieces: list[list[Part]] = []
    read: set[Expr] = set()
    for part in parts:
        needed = {node for node in walk([part.value]) if node.kind == "coefficient"}
        if not pieces or (len(read) >= _COEFFICIENTS_PER_PIECE and not needed <= read):
            pieces.append([])
            read = set()
        pieces[-1].append(part)
        read |= needed
    return pieces


def _begin(code: Source, spec: ContractionSpec) -> Loads:
    """Declare the arguments that both kernels have, and return a printer's inputs for them."""
    code.array("slots", ROWS, dtype="int64")  # which coefficients each atom takes
    code.array("coefficients", "elements", len(spec.terms), spec.channels)
    code.array("inputs", ROWS, width(spec.inputs))
    code.tile(spec.channels)
    code.channels(spec.channels)
    inputs = _loads(code, spec, "input", "inputs", "row", width(spec.inputs))
    coefficients_width = len(spec.terms) * spec.channels
    return inputs | _loads(code, spec, "coefficient", "coefficients", "tl.load(slots + row)", coefficients_width)


def _loads(code: Source, spec: ContractionSpec, kind: str, array: str, row: str, row_width: int) -> Loads:
    """One symbol of this kind for each component in a row of `array`."""
    first = code.let(f"{array} + {row} * {row_width} + channel")
    columns = range(0, row_width, spec.channels)
    return {symbol(kind, index): partial(code.load, f"{first} + {column}") for index, column in enumerate(columns)}


def _add_parts(code: Source, spec: ContractionSpec, parts: list[Part], inputs: Loads, row: str) -> None:
    target = code.let(f"{row} + channel")
    printer = Printer(code, inputs)
    sums: dict[int, str] = {}
    for component, value in parts:
        code.accumulate(sums, component, printer(value))
    for component, name in sums.items():  # no other program touches these, but an atomic spares the load
        code.add_atomically(f"{target} + {component * spec.channels}", name, "present & exist")
