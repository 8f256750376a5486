"""The symmetric contraction on a tile of atoms. Channels are the lanes; coefficients are [slot, term, channel]."""

from collections.abc import Callable
from functools import partial

from gpcalc.kernels.expression import Expr, symbol, walk
from gpcalc.kernels.gpu.source import Module, Printer, Source
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec
from gpcalc.kernels.signature import ROWS

_COEFFICIENTS_PER_PIECE = 40


def generate_contraction(module: Module, spec: ContractionSpec, reverse: bool) -> None:
    """The forward kernel adds to `outputs`, and the reverse one to `grad_inputs`."""
    pieces, read = list[list[tuple[int, Expr]]](), set[Expr]()
    for part in spec.reverse() if reverse else spec.forward():
        own = {node for node in walk([part[1]]) if node.kind == "coefficient"}
        if not pieces or (len(read) >= _COEFFICIENTS_PER_PIECE and own - read):
            pieces.append([])
            read = set()
        pieces[-1].append(part)
        read |= own
    for parts in pieces:
        _generate_piece(module.kernel(), spec, parts, reverse)


def _generate_piece(code: Source, spec: ContractionSpec, parts: list[tuple[int, Expr]], reverse: bool) -> None:
    code.array("slots", ROWS, dtype="int64")  # which coefficients each atom takes
    code.array("coefficients", "elements", len(spec.terms), spec.channels)
    code.array("inputs", ROWS, width(spec.inputs))
    if reverse:
        code.array("grad_outputs", ROWS, width(spec.outputs))
        code.array("grad_inputs", ROWS, width(spec.inputs))
    else:
        code.array("outputs", ROWS, width(spec.outputs))
    channels, terms, wide, narrow = spec.channels, len(spec.terms), width(spec.inputs), width(spec.outputs)
    code.tile(channels)
    code.channels(channels)

    def loads(kind: str, start: str, count: int) -> dict[Expr, Callable[[], str]]:
        first = code.let(f"{start} + channel")
        return {symbol(kind, n): partial(code.load, f"{first} + {n * channels}") for n in range(count)}

    inputs = loads("input", f"inputs + row * {wide}", wide // channels)
    inputs |= loads("coefficient", f"coefficients + tl.load(slots + row) * {terms * channels}", terms)
    if reverse:
        inputs |= loads("adjoint", f"grad_outputs + row * {narrow}", narrow // channels)
    target = code.let(f"grad_inputs + row * {wide} + channel" if reverse else f"outputs + row * {narrow} + channel")
    printer, sums = Printer(code, inputs), dict[int, str]()
    for index, part in parts:
        code.accumulate(sums, index, printer(part))
    for index, value in sums.items():  # no other program touches these, but an atomic spares the load
        code.add_atomically(f"{target} + {index * channels}", value, "present & exist")
