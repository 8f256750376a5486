"""The node operations that have their own code on a GPU. Each follows `backends.base.TileOperation`.

Gates and norms have none: they are derived from their plain definitions.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gpcalc.backends.base import AtomArrays, TileOperation
from gpcalc.backends.gpu.selfcheck import checked, sample
from gpcalc.backends.plan import Action, Rows, Tile
from gpcalc.kernels.gpu.compiler import Generator, load_kernel
from gpcalc.kernels.gpu.contraction import generate_contraction, generate_contraction_reverse
from gpcalc.kernels.irreps import SCALAR
from gpcalc.kernels.ops.linear import LinearSpec
from gpcalc.nn.equivariant.contraction import Contraction
from gpcalc.nn.equivariant.linear import Linear, split_blocks
from gpcalc.nn.recompute import pull_back, tiles

_PLAIN_TILE = 256  # atoms; the plain contraction keeps every term


class _Matrices:
    """One direction of a linear map, as torch's matrix products."""

    def __init__(
        self,
        spec: LinearSpec,
        matrices: dict[tuple[int, int], Tensor],  # by input block and output block
        bias: Tensor | None,
        slots: list[int] | None,
        accumulate: bool,
    ) -> None:
        self._spec = spec
        self._matrices = matrices
        self._bias = bias
        self._slots = slots
        self._accumulate = accumulate

    def run(self, atoms: AtomArrays, tile: Tile, inputs: Tensor, outputs: Tensor) -> None:
        """A map that depends on the element costs one product for each element present, and gathers no matrices."""
        results = tile.of(outputs)
        if not self._accumulate:
            results.zero_()
        # As [component, atom, channel], blocks are multiplied where they lie.
        sources = [block.transpose(0, 1) for block in split_blocks(self._spec.inputs, tile.of(inputs))]
        targets = [block.transpose(0, 1) for block in split_blocks(self._spec.outputs, results)]
        for (source, target), matrix in self._matrices.items():
            if self._slots is None:
                targets[target] += sources[source] @ matrix
                continue
            for number in atoms.graph.composition:
                chosen = (tile.of(atoms.graph.numbers) == number)[:, None].to(results.dtype)
                targets[target].addcmul_(sources[source] @ matrix[self._slots[number]], chosen)
        if self._bias is not None:
            scalars = [block.irrep for block in self._spec.outputs].index(SCALAR)
            targets[scalars] += self._bias


class GpuLinear:
    """The reverse of a linear map is the same code, with the matrices transposed and no bias."""

    needs_inputs = False

    def __init__(self, linear: Linear, add_to_outputs: bool, add_to_gradient: bool) -> None:
        matrices = {
            pair: matrix.detach() for pair, matrix in zip(linear.spec.block_pairs, linear.matrices, strict=True)
        }
        transposes = {(target, source): matrix.mT for (source, target), matrix in matrices.items()}
        bias = None if linear.bias is None else linear.bias.detach()
        slots = None if linear.slots is None else linear.slots.tolist()
        self._forward = _Matrices(linear.spec, matrices, bias, slots, accumulate=add_to_outputs)
        self._reverse = _Matrices(linear.spec.transposed, transposes, None, slots, accumulate=add_to_gradient)

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        return Action("dense", partial(self._forward.run, atoms), {"inputs": inputs, "outputs": outputs})

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        return Action("dense", partial(self._reverse.run, atoms), {"inputs": grad_outputs, "outputs": grad_inputs})


class _Polynomial(Protocol):
    """The contraction of rows that have already been multiplied: on the kernel, or if that fails its check, plain."""

    def forward(self, inputs: Tensor, numbers: Tensor, outputs: Tensor) -> None:
        """Fill `outputs`."""

    def reverse(self, inputs: Tensor, numbers: Tensor, grad_outputs: Tensor) -> Tensor:
        """Return the gradient of the inputs."""


class _KernelPolynomial:
    def __init__(self, contraction: Contraction, dtype: str) -> None:
        self._contraction = contraction
        self._dtype = dtype
        self._coefficients = (contraction.basis @ contraction.weights).detach().contiguous()

    def _launch(self, generator: Generator, numbers: Tensor, **rows: Tensor) -> None:
        kernel = load_kernel(generator, self._dtype, self._contraction.spec)
        kernel(len(numbers), slots=self._contraction.slots[numbers], coefficients=self._coefficients, **rows)

    def forward(self, inputs: Tensor, numbers: Tensor, outputs: Tensor) -> None:
        self._launch(generate_contraction, numbers, inputs=inputs, outputs=outputs.zero_())

    def reverse(self, inputs: Tensor, numbers: Tensor, grad_outputs: Tensor) -> Tensor:
        grad_inputs = torch.zeros_like(inputs)
        self._launch(
            generate_contraction_reverse, numbers, inputs=inputs, grad_outputs=grad_outputs, grad_inputs=grad_inputs
        )
        return grad_inputs


class _PlainPolynomial:
    def __init__(self, contraction: Contraction) -> None:
        self._polynomial = contraction.polynomial

    def forward(self, inputs: Tensor, numbers: Tensor, outputs: Tensor) -> None:
        for part in tiles(range(len(inputs)), _PLAIN_TILE):
            outputs[part] = self._polynomial(inputs[part], numbers[part])

    def reverse(self, inputs: Tensor, numbers: Tensor, grad_outputs: Tensor) -> Tensor:
        grad_inputs = torch.empty_like(inputs)
        for part in tiles(range(len(inputs)), _PLAIN_TILE):
            polynomial = partial(self._polynomial, numbers=numbers[part])
            (grad_inputs[part],) = pull_back(polynomial, [inputs[part]], grad_outputs[part])
        return grad_inputs


class _GpuContraction:
    """The polynomial is a kernel, and torch applies the multipliers around it."""

    needs_inputs = True

    def __init__(self, contraction: Contraction, dtype: str) -> None:
        self._contraction = contraction
        self._kernel: _Polynomial = _KernelPolynomial(contraction, dtype)
        self._plain: _Polynomial = _PlainPolynomial(contraction)

    def _polynomial(self) -> _Polynomial:
        key = self._contraction.spec, self._contraction.weights.dtype
        return checked("contraction", key, self._kernel, self._plain, self._trial)

    def _trial(self, polynomial: _Polynomial) -> list[Tensor]:
        like = self._contraction.weights
        numbers = torch.tensor([1, 8, 29]).to(like.device)
        inputs = sample(like, len(numbers), self._contraction.input_width, seed=0)
        outputs = inputs.new_empty(len(numbers), self._contraction.output_width)
        polynomial.forward(inputs, numbers, outputs)
        return [outputs, polynomial.reverse(inputs, numbers, sample(like, *outputs.shape, seed=1))]

    def forward(self, atoms: AtomArrays, inputs: Rows, outputs: Rows) -> Action:
        polynomial = self._polynomial()

        def run(tile: Tile, inputs: Tensor, multipliers: Tensor, outputs: Tensor) -> None:
            multiplied = tile.of(inputs) * tile.of(multipliers)[:, None]
            polynomial.forward(multiplied, tile.of(atoms.graph.numbers), tile.of(outputs))

        return Action("kernels", run, {"inputs": inputs, "multipliers": atoms.multipliers, "outputs": outputs})

    def reverse(self, atoms: AtomArrays, inputs: Rows, grad_outputs: Rows, grad_inputs: Rows) -> Action:
        polynomial = self._polynomial()

        def run(tile: Tile, **arrays: Tensor) -> None:
            rows = tile.of(arrays["inputs"])
            multipliers = tile.of(arrays["multipliers"])[:, None]
            numbers = tile.of(atoms.graph.numbers)
            grad_multiplied = polynomial.reverse(rows * multipliers, numbers, tile.of(arrays["grad_outputs"]))
            tile.of(arrays["grad_multipliers"]).add_((grad_multiplied * rows).sum(dim=1))
            torch.mul(grad_multiplied, multipliers, out=tile.of(arrays["grad_inputs"]))

        arrays = {"inputs": inputs, "multipliers": atoms.multipliers, "grad_multipliers": atoms.grad_multipliers}
        return Action("kernels", run, arrays | {"grad_outputs": grad_outputs, "grad_inputs": grad_inputs})


# By the exact class of an operation, since a subclass may compute something else. Each takes it and the dtype.
OPERATIONS: dict[type, Callable[[Any, str], TileOperation]] = {Contraction: _GpuContraction}
