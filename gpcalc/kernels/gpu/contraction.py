"""The symmetric contraction on a tile of atoms. Channels are the lanes.

Each atom's inputs are multiplied by a number of its own first.
"""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.expression import Expr, symbol, walk
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec, Part
from gpcalc.kernels.signature import ROWS

_COEFFICIENTS_PER_PIECE = 110

Loads = dict[Expr, Callable[[], str]]


def generate_contraction(module: Module, spec: ContractionSpec) -> None:
    """It fills `outputs`."""
    for parts in _pieces(spec.forward()):
        code = _begin(module, spec)
        code.array("outputs", ROWS, width(spec.outputs))
        sums = _add_up(code, parts, _operands(code, spec))
        _write(module, spec, sums, "outputs", width(spec.outputs))


def generate_contraction_reverse(module: Module, spec: ContractionSpec) -> None:
    """It fills `grad_inputs`, and adds to `grad_multipliers`."""
    for parts in _pieces(spec.reverse()):
        code = _begin_reverse(module, spec)
        grad_outputs = _loads(code, spec, "grad output", "grad_outputs", "row", width(spec.outputs))
        sums = _add_up(code, parts, _operands(code, spec) | grad_outputs)
        _write(module, spec, sums, "grad_inputs", width(spec.inputs))
    _reverse_multiplication(_begin_reverse(module, spec), spec)


def _reverse_multiplication(code: Source, spec: ContractionSpec) -> None:
    """The last piece, which finds the gradient of the multiplied inputs in `grad_inputs`."""
    multiplier = code.load("multipliers + row")
    first = code.let(f"row * {width(spec.inputs)} + channel")
    overlap = code.zeros()
    with code.loop(0, width(spec.inputs), spec.channels) as column:
        address = code.let(f"grad_inputs + {first} + {column}")
        grad_multiplied = code.load(address, "present & exist")
        code.line(f"{overlap} += {grad_multiplied} * {code.load(f'inputs + {first} + {column}')}")
        code.store(address, f"{grad_multiplied} * {multiplier}", "present & exist")
    code.add_atomically("grad_multipliers + row", code.row_sum(overlap), "present")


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


def _begin(module: Module, spec: ContractionSpec) -> Source:
    """The next piece, with the arguments that both directions have."""
    code = module.kernel()
    code.array("numbers", ROWS, dtype="int64")
    code.array("slots", "atomic_numbers", dtype="int64")  # which coefficients each element takes
    code.array("coefficients", "elements", len(spec.terms), spec.channels)
    code.array("inputs", ROWS, width(spec.inputs))
    code.array("multipliers", ROWS)
    code.tile(spec.channels)
    code.channels(spec.channels)
    return code


def _begin_reverse(module: Module, spec: ContractionSpec) -> Source:
    code = _begin(module, spec)
    code.array("grad_outputs", ROWS, width(spec.outputs))
    code.array("grad_inputs", ROWS, width(spec.inputs))
    code.array("grad_multipliers", ROWS)
    return code


def _operands(code: Source, spec: ContractionSpec) -> Loads:
    """A printer's inputs: the coefficients, and the multiplied inputs."""
    multiplier = code.load("multipliers + row")

    def multiplied(load: Callable[[], str]) -> str:
        return code.let(f"{load()} * {multiplier}")

    inputs = _loads(code, spec, "input", "inputs", "row", width(spec.inputs))
    slot = code.load("slots + tl.load(numbers + row)")
    coefficients = _loads(code, spec, "coefficient", "coefficients", slot, len(spec.terms) * spec.channels)
    return coefficients | {node: partial(multiplied, load) for node, load in inputs.items()}


def _loads(code: Source, spec: ContractionSpec, kind: str, array: str, row: str, row_width: int) -> Loads:
    """One symbol of this kind for each component in a row of `array`."""
    first = code.let(f"{array} + {row} * {row_width} + channel")
    columns = range(0, row_width, spec.channels)
    return {symbol(kind, index): partial(code.load, f"{first} + {column}") for index, column in enumerate(columns)}


def _add_up(code: Source, parts: list[Part], inputs: Loads) -> dict[int, str]:
    printer = Printer(code, inputs)
    sums: dict[int, str] = {}
    for component, value in parts:
        code.accumulate(sums, component, printer(value))
    return sums


def _write(module: Module, spec: ContractionSpec, sums: dict[int, str], array: str, row_width: int) -> None:
    """The first piece fills every component of `array`, and the later ones add to theirs."""
    code = module.sources[-1]
    target = code.let(f"{array} + row * {row_width} + channel")
    if len(module.sources) == 1:
        zeros = code.zeros()
        for component, column in enumerate(range(0, row_width, spec.channels)):
            code.store(f"{target} + {column}", sums.get(component, zeros), "present & exist")
        return
    for component, name in sums.items():  # no other program touches these, but an atomic spares the load
        code.add_atomically(f"{target} + {component * spec.channels}", name, "present & exist")
