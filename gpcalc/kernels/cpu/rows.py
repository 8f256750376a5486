"""Kernels that move or add whole rows. The rows' width is an argument, so one kernel serves all."""

from collections.abc import Callable

from gpcalc.kernels.cpu.builder import Function, Pointer, Value
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.signature import ROWS


def _along(code: Function, length: Value, write: Callable[[Value, int], None]) -> None:
    """Call `write(column, lanes)` for the whole vectors in `length` reals, and then for each real that is left."""
    in_vectors = length & -code.lanes
    with code.loop(0, in_vectors, code.lanes) as column:
        write(column, code.lanes)
    with code.loop(in_vectors, length) as column:
        write(column, 1)


def _copy(code: Function, source: Pointer, target: Pointer, length: Value) -> None:
    _along(code, length, lambda column, lanes: target.store(column, source.load(column, lanes)))


def _add(code: Function, source: Pointer, target: Pointer, length: Value) -> None:
    _along(code, length, lambda column, lanes: target.add(column, source.load(column, lanes)))


def generate_zero(code: Function, _: Target) -> None:
    target = code.array("target", ROWS, "width")
    length = code.count * code.size("width")
    _along(code, length, lambda column, lanes: target.store(column, code.constant(0, code.real, lanes)))


def generate_copy(code: Function, _: Target) -> None:
    source = code.array("source", ROWS, "width")
    target = code.array("target", ROWS, "width")
    _copy(code, source, target, code.count * code.size("width"))


def generate_add(code: Function, _: Target) -> None:
    source = code.array("source", ROWS, "width")
    target = code.array("target", ROWS, "width")
    _add(code, source, target, code.count * code.size("width"))


def generate_gather(code: Function, _: Target) -> None:
    width = code.size("width")
    table = code.array("table", "table_rows", "width")
    indices = code.array("indices", ROWS, dtype="int64")
    target = code.array("target", ROWS, "width")
    with code.loop(0, code.count) as row:
        _copy(code, table + indices.load(row) * width, target + row * width, width)


def generate_scatter_add(code: Function, _: Target) -> None:
    width = code.size("width")
    source = code.array("source", ROWS, "width")
    indices = code.array("indices", ROWS, dtype="int64")
    table = code.array("table", "table_rows", "width")
    with code.loop(0, code.count) as row:
        _add(code, source + row * width, table + indices.load(row) * width, width)


def generate_add_energies(code: Function, _: Target) -> None:
    outputs = code.array("outputs", ROWS, 1)
    scales = code.array("scales", ROWS, dtype="float64")
    energies = code.array("energies", ROWS, dtype="float64")
    with code.loop(0, code.count) as row:
        energies.add(row, outputs.load(row).to("double") * scales.load(row))
