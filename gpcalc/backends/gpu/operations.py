"""The node operations that have their own code on a GPU. Each follows `backends.base.TileOperation`."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpcalc.backends.base import AtomArrays, TileOperation
from gpcalc.backends.derived import DerivedOperation
from gpcalc.backends.gpu.selfcheck import checked, checked_code, sample
from gpcalc.backends.gpu.sweeps import Binder, GpuTile, Launch, bind_code, in_small_tiles, kernel_code, run_code
from gpcalc.backends.plan import Action, Rows, Tile
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.gpu.contraction import generate_contraction, generate_contraction_reverse
from gpcalc.kernels.gpu.gate import generate_gate, generate_gate_reverse
from gpcalc.kernels.gpu.linear import generate_linear, strips
from gpcalc.kernels.gpu.multiply import generate_multiply, generate_multiply_reverse
from gpcalc.kernels.gpu.norm import generate_norm, generate_norm_reverse
from gpcalc.kernels.irreps import SCALAR
from gpcalc.kernels.signature import dtype_name
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.linear import Linear, split_blocks
from gpcalc.nn.equivariant.multiply import Multiply
from gpcalc.nn.equivariant.norm import Norm
from gpcalc.nn.equivariant.operation import AtomValues, NodeOperation

_TRIAL_ROWS = 3


def _trial_numbers(slots: Tensor) -> Tensor:
    """Atomic numbers that take different weights, and are not in the order of those."""
    return torch.stack([slots.argmax(), slots.argmin(), slots.argmax()])


def _scalars(linear: Linear, outputs: Tensor) -> Tensor:
    """The columns that have a bias."""
    irreps = [block.irrep for block in linear.spec.outputs]
    return split_blocks(linear.spec.outputs, outputs)[irreps.index(SCALAR)]


class _SharedMap:
    """A linear map that all elements share: one batched product of torch's for each irrep, with no temporaries."""

    def __init__(self, linear: Linear, accumulate: bool) -> None:
        self._linear = linear
        self._accumulate = accumulate

    def code(self) -> Binder:
        return Binder(self._bind)

    def _bind(self, tile: GpuTile, numbers: Tensor, inputs: Tensor, outputs: Tensor) -> list[Launch]:
        linear = self._linear
        # As [component, atom, channel], blocks are multiplied where they lie.
        sources = [block.transpose(0, 1) for block in split_blocks(linear.spec.inputs, tile.of(inputs))]
        targets = [block.transpose(0, 1) for block in split_blocks(linear.spec.outputs, tile.of(outputs))]
        launches: list[Launch] = []
        for (source, target), matrix in zip(linear.spec.block_pairs, linear.matrices, strict=True):
            batch = matrix.detach().expand(len(sources[source]), -1, -1)
            launches.append(partial(targets[target].baddbmm_, sources[source], batch, beta=int(self._accumulate)))
        if not self._accumulate:
            fed = {target for _, target in linear.spec.block_pairs}
            launches += [block.zero_ for target, block in enumerate(targets) if target not in fed]
        if linear.bias is not None:
            launches.append(partial(_scalars(linear, tile.of(outputs)).add_, linear.bias.detach()))
        return launches


class _MapByElement:
    """A linear map whose matrices depend on the element: one kernel, or if that fails its check, the plain form."""

    def __init__(self, linear: Linear, slots: Tensor, accumulate: bool) -> None:
        self._linear = linear
        self._slots = slots
        self._accumulate = accumulate
        self._weights = torch.cat([stack.detach().flatten(1) for stack in linear.matrices], dim=1)
        self._strips = torch.tensor(strips(linear.spec), dtype=torch.int32).to(slots.device)
        self._bias = self._weights.new_zeros(linear.output_width)
        if linear.bias is not None:
            _scalars(linear, self._bias[None]).copy_(linear.bias.detach())
        self._kernel = load_kernel(generate_linear, dtype_name(self._weights.dtype), linear.spec, accumulate)

    def code(self) -> Binder:
        key = self._linear.spec, self._accumulate, self._weights.dtype
        return checked_code("linear", key, Binder(self._bind), in_small_tiles(self._run_plain), self._trial)

    def _bind(self, tile: GpuTile, numbers: Tensor, inputs: Tensor, outputs: Tensor) -> list[Launch]:
        """The elements last as long as the plan, so the rows are sorted here and not in a replay."""
        sorted_slots, order = self._slots[tile.of(numbers)].sort(stable=True)
        grouping = {"order": order.int(), "sorted_slots": sorted_slots.int()}
        constants = {"strips": self._strips, "weights": self._weights, "bias": self._bias}
        rows = {"inputs": tile.of(inputs), "outputs": tile.of(outputs)}
        return [self._kernel.bind(tile.count, **grouping, **constants, **rows)]

    def _run_plain(self, tile: Tile, numbers: Tensor, inputs: Tensor, outputs: Tensor) -> None:
        with torch.no_grad():
            results = self._linear(tile.of(inputs), AtomValues(tile.of(numbers)))
        tile.of(outputs).copy_(tile.of(outputs) + results if self._accumulate else results)

    def _trial(self, code: Binder) -> list[Tensor]:
        inputs = sample(self._weights, _TRIAL_ROWS, self._linear.input_width, seed=0)
        outputs = sample(self._weights, _TRIAL_ROWS, self._linear.output_width, seed=1)
        run_code(code, _TRIAL_ROWS, {"numbers": _trial_numbers(self._slots), "inputs": inputs, "outputs": outputs})
        return [outputs]


def _map(linear: Linear, accumulate: bool) -> _SharedMap | _MapByElement:
    if linear.slots is None:
        return _SharedMap(linear, accumulate)
    return _MapByElement(linear, linear.slots, accumulate)


class GpuLinear:
    """The reverse of a linear map is the same code, with the matrices transposed and no bias."""

    needs_inputs = False

    def __init__(self, linear: Linear, add_to_outputs: bool, add_to_gradient: bool) -> None:
        spec = linear.spec
        matrices = dict(zip(spec.block_pairs, linear.matrices, strict=True))
        transposes = [matrices[source, target].detach().mT for target, source in spec.transposed.block_pairs]
        self._forward = _map(linear, accumulate=add_to_outputs)
        self._reverse = _map(Linear(spec.transposed, transposes, slots=linear.slots), accumulate=add_to_gradient)

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        arrays = {"numbers": atoms.graph.numbers, "inputs": inputs, "outputs": outputs}
        return Action("dense", self._forward.code(), arrays)

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        arrays = {"numbers": atoms.graph.numbers, "inputs": grad_outputs, "outputs": grad_inputs}
        return Action("dense", self._reverse.code(), arrays)


class _KernelPair:
    """An operation whose two kernels take the place of its derived actions' code, once they have passed their check."""

    needs_inputs = True

    def __init__(self, operation: NodeOperation, key: Hashable, dtype: str, forward: Binder, reverse: Binder) -> None:
        self._operation = operation
        self._key = key, dtype
        self._dtype = getattr(torch, dtype)
        self._derived = DerivedOperation(operation)
        self._forward = forward
        self._reverse = reverse

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        return self._with_kernel(self._derived.forward(atoms, inputs, outputs), self._forward, atoms)

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        return self._with_kernel(self._derived.reverse(atoms, inputs, grad_outputs, grad_inputs), self._reverse, atoms)

    def _with_kernel(self, derived: Action, kernel: Binder, atoms: AtomArrays) -> Action:
        def bind(tile: GpuTile, **arrays: Any) -> list[Launch]:
            name = type(self._operation).__name__.lower()
            passes = checked(name, self._key, fused=True, plain=False, trial=partial(self._trial, atoms))
            return bind_code(kernel if passes else in_small_tiles(derived.code), tile, arrays)

        return replace(derived, code=Binder(bind))

    def _trial(self, real_atoms: AtomArrays, fused: bool) -> list[Tensor]:
        """Both directions on a few made-up atoms. The results start with numbers in them, as in a plan."""
        operation = self._operation
        like = real_atoms.graph.numbers.new_empty(0, dtype=self._dtype)
        inputs, grad_inputs = sample(like, 2, _TRIAL_ROWS, operation.input_width, seed=0)
        outputs, grad_outputs = sample(like, 2, _TRIAL_ROWS, operation.output_width, seed=1)
        multipliers, grad_multipliers = sample(like, 2, _TRIAL_ROWS, seed=2)
        numbers = real_atoms.graph.numbers.new_ones(_TRIAL_ROWS)
        if isinstance(operation, Contraction):
            numbers = _trial_numbers(operation.slots)
        atoms = AtomArrays(real_atoms.graph._replace(numbers=numbers), multipliers, grad_multipliers)

        forward = self._derived.forward(atoms, inputs, outputs)
        reverse = self._derived.reverse(atoms, inputs, grad_outputs, grad_inputs)
        run_code(self._forward if fused else forward.code, _TRIAL_ROWS, forward.arrays)
        run_code(self._reverse if fused else reverse.code, _TRIAL_ROWS, reverse.arrays)
        return [outputs, grad_inputs, grad_multipliers]


def _gate(gate: Gate, dtype: str) -> TileOperation:
    forward = kernel_code(load_kernel(generate_gate, dtype, gate.spec))
    reverse = kernel_code(load_kernel(generate_gate_reverse, dtype, gate.spec))
    return _KernelPair(gate, gate.spec, dtype, forward, reverse)


def _norm(norm: Norm, dtype: str) -> TileOperation:
    weights = {"metric": norm.metric, "gain": norm.gain.detach()}
    forward = kernel_code(load_kernel(generate_norm, dtype, norm.input_width), **weights)
    reverse = kernel_code(load_kernel(generate_norm_reverse, dtype, norm.input_width), **weights)
    return _KernelPair(norm, norm.input_width, dtype, forward, reverse)


def _multiply(multiply: Multiply, dtype: str) -> TileOperation:
    forward = kernel_code(load_kernel(generate_multiply, dtype, multiply.input_width))
    reverse = kernel_code(load_kernel(generate_multiply_reverse, dtype, multiply.input_width))
    return _KernelPair(multiply, multiply.input_width, dtype, forward, reverse)


def _contraction(contraction: Contraction, dtype: str) -> TileOperation:
    coefficients = (contraction.basis @ contraction.weights).detach().contiguous()
    weights = {"slots": contraction.slots, "coefficients": coefficients}
    forward = kernel_code(load_kernel(generate_contraction, dtype, contraction.spec), **weights)
    reverse = kernel_code(load_kernel(generate_contraction_reverse, dtype, contraction.spec), **weights)
    return _KernelPair(contraction, contraction.spec, dtype, forward, reverse)


# By the exact class of an operation, since a subclass may compute something else. Each takes it and the dtype.
OPERATIONS: dict[type, Callable[[Any, str], TileOperation]] = {
    Gate: _gate,
    Norm: _norm,
    Multiply: _multiply,
    Contraction: _contraction,
}
