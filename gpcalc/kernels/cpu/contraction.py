"""The symmetric contraction on a tile of atoms. Channels are the lanes.

Each atom's inputs are multiplied by a number of its own first. Channels are the outer loop, so that atoms of one
element share their coefficients in the cache. Those lie as [element][vector of channels][term][lane].
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.kernels.cpu.builder import Function, Pointer, Value, channel_runs
from gpcalc.kernels.cpu.printer import Printer, given
from gpcalc.kernels.cpu.target import Target
from gpcalc.kernels.expression import Expr, symbol
from gpcalc.kernels.irreps import width
from gpcalc.kernels.ops.contraction import ContractionSpec, Part
from gpcalc.kernels.signature import ROWS

Loads = dict[Expr, Callable[[], Value]]


def pack_coefficients(coefficients: np.ndarray, lanes: int) -> np.ndarray:
    """One element's coefficients, from [term, channel] to [vector of channels, term, lane]."""
    padded = np.pad(coefficients, [(0, 0), (0, -coefficients.shape[1] % lanes)])
    return padded.reshape(len(padded), -1, lanes).swapaxes(0, 1)


class _Operands:
    """The arguments that all the kernels have, and the code that reads them."""

    def __init__(self, code: Function, spec: ContractionSpec) -> None:
        self._code = code
        self._spec = spec
        self._numbers = code.array("numbers", ROWS, dtype="int64")
        # Only the elements that are present have coefficients, so this table holds addresses.
        self._addresses = code.array("coefficient_addresses", ATOMIC_NUMBERS, dtype="int64")
        self.inputs = code.array("inputs", ROWS, width(spec.inputs))
        self.multipliers = code.array("multipliers", ROWS)

    def components(self, first: Pointer, row_width: int, lanes: int) -> list[Value]:
        """Every component of a row, for `lanes` channels from `first` on."""
        columns = range(0, row_width, self._spec.channels)
        return [first.load(column, lanes).resize(self._code.lanes) for column in columns]

    def first_coefficient(self, atom: Value, channel: Value) -> Pointer:
        return self._code.pointer_at(self._addresses.load(self._numbers.load(atom))) + channel * len(self._spec.terms)

    def coefficients(self, atom: Value, channel: Value) -> Loads:
        code = self._code
        terms = len(self._spec.terms)
        first = self.first_coefficient(atom, channel)
        return {symbol("coefficient", n): partial(first.load, n * code.lanes, code.lanes) for n in range(terms)}


def _symbols(kind: str, values: list[Value]) -> Loads:
    return {symbol(kind, index): given(value) for index, value in enumerate(values)}


def _add_up(code: Function, inputs: Loads, parts: list[Part], components: int) -> list[Value]:
    printer = Printer(code, inputs)
    sums = [code.zeros() for _ in range(components)]
    for component, value in parts:
        sums[component] = printer.accumulate(sums[component], value)
    return sums


def generate_contraction(code: Function, _: Target, spec: ContractionSpec) -> None:
    """It fills `outputs`."""
    input_width = width(spec.inputs)
    output_width = width(spec.outputs)
    operands = _Operands(code, spec)
    outputs = code.array("outputs", ROWS, output_width)
    parts = spec.forward()
    for start, stop, lanes in channel_runs(spec.channels, code.lanes):
        with code.loop(start, stop, lanes) as channel, code.loop(0, code.count) as atom:
            inputs = operands.components(operands.inputs + (atom * input_width + channel), input_width, lanes)
            loads = _symbols("input", [value * operands.multipliers.load(atom) for value in inputs])
            loads |= operands.coefficients(atom, channel)
            for component, value in enumerate(_add_up(code, loads, parts, output_width // spec.channels)):
                outputs.store(atom * output_width + channel + component * spec.channels, value.resize(lanes))


def generate_contraction_reverse(code: Function, _: Target, spec: ContractionSpec) -> None:
    """It fills `grad_inputs`, and adds to `grad_multipliers`."""
    input_width = width(spec.inputs)
    output_width = width(spec.outputs)
    operands = _Operands(code, spec)
    grad_outputs = code.array("grad_outputs", ROWS, output_width)
    grad_inputs = code.array("grad_inputs", ROWS, input_width)
    grad_multipliers = code.array("grad_multipliers", ROWS)
    parts = spec.reverse()
    for start, stop, lanes in channel_runs(spec.channels, code.lanes):
        with code.loop(start, stop, lanes) as channel, code.loop(0, code.count) as atom:
            first = atom * input_width + channel
            multiplier = operands.multipliers.load(atom)
            inputs = operands.components(operands.inputs + first, input_width, lanes)
            loads = _symbols("input", [value * multiplier for value in inputs])
            grad_row = grad_outputs + (atom * output_width + channel)
            loads |= _symbols("grad output", operands.components(grad_row, output_width, lanes))
            loads |= operands.coefficients(atom, channel)
            grad_multiplied = _add_up(code, loads, parts, len(inputs))

            inputs = operands.components(operands.inputs + first, input_width, lanes)  # again, to spare registers
            grad_multipliers.add(atom, code.dot(grad_multiplied, inputs).lane_sum())
            for component, value in enumerate(grad_multiplied):
                grad_inputs.store(first + component * spec.channels, (value * multiplier).resize(lanes))


def generate_contraction_weights(code: Function, _: Target, spec: ContractionSpec) -> None:
    """It adds to the coefficients' gradients. Those lie where `coefficient_addresses` points, and in the same way."""
    input_width = width(spec.inputs)
    output_width = width(spec.outputs)
    operands = _Operands(code, spec)
    grad_outputs = code.array("grad_outputs", ROWS, output_width)
    for start, stop, lanes in channel_runs(spec.channels, code.lanes):
        with code.loop(start, stop, lanes) as channel, code.loop(0, code.count) as atom:
            inputs = operands.components(operands.inputs + (atom * input_width + channel), input_width, lanes)
            loads = _symbols("input", [value * operands.multipliers.load(atom) for value in inputs])
            grad_row = grad_outputs + (atom * output_width + channel)
            printer = Printer(code, loads | _symbols("grad output", operands.components(grad_row, output_width, lanes)))
            first = operands.first_coefficient(atom, channel)
            for term, gradient in enumerate(spec.grad_coefficients()):
                first.store(term * code.lanes, printer.accumulate(first.load(term * code.lanes, code.lanes), gradient))
