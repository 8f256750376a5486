"""What becomes of a tile of messages, with the methods of the CPU's `LinearUpdate` and `ProductUpdate`."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpcalc.backends.gpu import tiles
from gpcalc.backends.gpu.nodes import DeviceLinear
from gpcalc.backends.gpu.selfcheck import checked, pull_back, sample
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.gpu.contraction import generate_contraction
from gpcalc.kernels.irreps import width
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.product import Product

_PLAIN_TILE = 256  # atoms; the plain form keeps every term


class DeviceLinearUpdate:
    def __init__(self, after: Linear) -> None:
        self._after, self._transposed = DeviceLinear(after), DeviceLinear(after, transposed=True)

    def forward(self, graph: Graph, output: Tensor, multipliers: None) -> tuple[Callable, list[Tensor]]:
        return lambda rows, messages: self._after(messages, rows, graph, output[rows]), []

    def reverse(self, graph: Graph, adjoint: Tensor, saved: list[Tensor], multipliers: None) -> tuple[Callable, None]:
        return lambda rows: self._transposed(adjoint[rows], rows, graph), None


class _Kernels:
    def __init__(self, product: Product) -> None:
        self._product, self._coefficients = product, (product.basis @ product.weights).detach().contiguous()

    def _launch(self, reverse: bool, numbers: Tensor, *arrays: Tensor) -> Tensor:
        kernel = load_kernel(generate_contraction, dtype_name(arrays[0].dtype), self._product.spec, reverse)
        kernel(len(numbers), self._product.slots[numbers], self._coefficients, *arrays)
        return arrays[-1]

    def forward(self, inputs: Tensor, numbers: Tensor) -> Tensor:
        return self._launch(False, numbers, inputs, inputs.new_zeros(len(inputs), width(self._product.spec.outputs)))

    def reverse(self, inputs: Tensor, numbers: Tensor, adjoint: Tensor) -> Tensor:
        return self._launch(True, numbers, inputs, adjoint, torch.zeros_like(inputs))


class _Plain:
    def __init__(self, product: Product) -> None:
        self._polynomial = product.polynomial

    def forward(self, inputs: Tensor, numbers: Tensor) -> Tensor:
        return torch.cat([self._polynomial(inputs[n], numbers[n]) for n in tiles(range(len(inputs)), _PLAIN_TILE)])

    def reverse(self, inputs: Tensor, numbers: Tensor, adjoint: Tensor) -> Tensor:
        parts = tiles(range(len(inputs)), _PLAIN_TILE)
        return torch.cat(
            [pull_back(partial(self._polynomial, numbers=numbers[n]), [inputs[n]], adjoint[n])[0] for n in parts]
        )


class DeviceProductUpdate:
    def __init__(self, after: Linear, product: Product) -> None:
        self._after, self._after_transposed = DeviceLinear(after), DeviceLinear(after, transposed=True)
        self._linear, self._linear_transposed = DeviceLinear(product.linear), DeviceLinear(product.linear, True)
        self._spec, self._like = product.spec, product.weights
        self._forms: tuple[_Kernels | _Plain, _Plain] = _Kernels(product), _Plain(product)

    def _form(self) -> _Kernels | _Plain:
        return checked("contraction", (self._spec, self._like.dtype), *self._forms, self._trial)

    def _trial(self, form: _Kernels | _Plain) -> list[Tensor]:
        numbers = torch.tensor([1, 8, 29]).to(self._like.device)
        inputs = sample(self._like, len(numbers), width(self._spec.inputs), seed=0)
        outputs = form.forward(inputs, numbers)
        return [outputs, form.reverse(inputs, numbers, sample(self._like, *outputs.shape, seed=1))]

    def forward(self, graph: Graph, output: Tensor, multipliers: Tensor) -> tuple[Callable, list[Tensor]]:
        kept, form = output.new_zeros(graph.owned, width(self._spec.inputs)), self._form()

        def step(rows: slice, messages: Tensor) -> None:
            inputs = self._after(messages, rows, graph, kept[rows]) * multipliers[rows, None]
            self._linear(form.forward(inputs, graph.numbers[rows]), rows, graph, output[rows])

        return step, [kept]

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], multipliers: Tensor
    ) -> tuple[Callable, Tensor]:
        by_multiplier, form = torch.zeros_like(multipliers), self._form()

        def step(rows: slice) -> Tensor:
            kept, factors = saved[0][rows], multipliers[rows, None]
            by_input = form.reverse(
                kept * factors, graph.numbers[rows], self._linear_transposed(adjoint[rows], rows, graph)
            )
            by_multiplier[rows] = (by_input * kept).sum(dim=1)
            return self._after_transposed(by_input * factors, rows, graph)

        return step, by_multiplier
