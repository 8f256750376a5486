"""The symmetric contraction on a tile of atoms. Channels are the SIMD lanes.

Each atom's inputs are multiplied by a number of its own first. Channels are the outer loop, so that atoms of one
element share their coefficients in the cache. Those lie as [element][vector of channels][term][lane].
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import numpy as np

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec
from gpcalc.kernels.signature import ROWS


def pack_coefficients(coefficients: np.ndarray, lanes: int) -> np.ndarray:
    """One element's, from [term, channel]."""
    padded = np.pad(coefficients, [(0, 0), (0, -coefficients.shape[1] % lanes)])
    return padded.reshape(len(padded), -1, lanes).swapaxes(0, 1)


class _Atoms:
    """The arguments that both kernels have, and the loops over them."""

    def __init__(self, code: Function, spec: ContractionSpec) -> None:
        self._code, self._spec = code, spec
        self.count = code.count
        self._numbers = code.array("numbers", ROWS, dtype="int64")
        # Only the elements that are present have coefficients, so this table holds addresses.
        self._addresses = code.array("coefficient_addresses", ATOMIC_NUMBERS, dtype="int64")
        self.inputs = code.array("inputs", ROWS, width(spec.inputs))
        self.multipliers = code.array("multipliers", ROWS)

    @contextmanager
    def each(self, start: int, stop: int, lanes: int) -> Iterator[tuple[Value, Value]]:
        with self._code.loop(start, stop, lanes) as channel, self._code.loop(0, self.count) as atom:
            yield atom, channel

    def components(self, row: Pointer, count: int, lanes: int) -> list[Value]:
        return [row.load(index * self._spec.channels, lanes).resize(self._code.lanes) for index in range(count)]

    def coefficients(self, atom: Value, channel: Value) -> dict[Expr, Callable[[], Value]]:
        code, terms = self._code, len(self._spec.terms)
        first = code.pointer_at(self._addresses.load(self._numbers.load(atom))) + channel * terms
        return {symbol("coefficient", n): partial(first.load, n * code.lanes, code.lanes) for n in range(terms)}


def _symbols(kind: str, values: list[Value]) -> dict[Expr, Callable[[], Value]]:
    return {symbol(kind, index): given(value) for index, value in enumerate(values)}


def _sums(printer: Printer, parts: list[tuple[int, Expr]], zeros: list[Value]) -> list[Value]:
    for index, part in parts:
        zeros[index] = printer.accumulate(zeros[index], part)
    return zeros


def generate_contraction(code: Function, _: Target, spec: ContractionSpec) -> None:
    """It fills `outputs`."""
    atoms = _Atoms(code, spec)
    outputs = code.array("outputs", ROWS, width(spec.outputs))
    parts = spec.forward()
    wide, narrow = width(spec.inputs), width(spec.outputs)
    for start, stop, lanes in channel_runs(spec.channels, code.lanes):
        with atoms.each(start, stop, lanes) as (atom, channel):
            raw = atoms.components(atoms.inputs + (atom * wide + channel), wide // spec.channels, lanes)
            inputs = _symbols("input", [value * atoms.multipliers.load(atom) for value in raw])
            printer = Printer(code, inputs | atoms.coefficients(atom, channel))
            for index, value in enumerate(_sums(printer, parts, [code.zeros()] * (narrow // spec.channels))):
                outputs.store(atom * narrow + channel + index * spec.channels, value.resize(lanes))


def generate_contraction_reverse(code: Function, _: Target, spec: ContractionSpec) -> None:
    """It fills `grad_inputs`, and adds to `grad_multipliers`."""
    atoms, parts = _Atoms(code, spec), spec.reverse()
    adjoints = code.array("grad_outputs", ROWS, width(spec.outputs))
    by_input = code.array("grad_inputs", ROWS, width(spec.inputs))
    by_multiplier = code.array("grad_multipliers", ROWS)
    wide, narrow = width(spec.inputs), width(spec.outputs)
    for start, stop, lanes in channel_runs(spec.channels, code.lanes):
        with atoms.each(start, stop, lanes) as (atom, channel):
            row, multiplier = atom * wide + channel, atoms.multipliers.load(atom)
            raw = atoms.components(atoms.inputs + row, wide // spec.channels, lanes)
            inputs = _symbols("input", [value * multiplier for value in raw])
            given_adjoints = atoms.components(adjoints + (atom * narrow + channel), narrow // spec.channels, lanes)
            printer = Printer(code, inputs | _symbols("adjoint", given_adjoints) | atoms.coefficients(atom, channel))
            slopes = _sums(printer, parts, [code.zeros()] * len(raw))
            by_multiplier.add(atom, code.dot(slopes, atoms.components(atoms.inputs + row, len(raw), lanes)).lane_sum())
            for index, slope in enumerate(slopes):
                by_input.store(row + index * spec.channels, (slope * multiplier).resize(lanes))
