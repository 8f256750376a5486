"""What becomes of a tile of messages while it is in the cache: a linear map, and in MACE the product basis."""

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.cpu.messages import TILE, TileStep
from gpcalc.backends.cpu.nodes import Rows, linear_kernel
from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.contraction import generate_contraction, generate_contraction_reverse, pack_coefficients
from gpcalc.kernels.cpu.target import host_target
from gpcalc.kernels.irreps import width
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.product import Product
from gpcalc.runtime.team import Member, aligned


class LinearUpdate:
    """output += after(messages)"""

    def __init__(self, after: Linear) -> None:
        self._after, self._transposed = linear_kernel(after, accumulate=True), linear_kernel(after, transposed=True)

    def forward(self, graph: Graph, output: Tensor, multipliers: None) -> tuple[TileStep, list[Tensor]]:
        """What to do with each tile's messages, and what the reverse needs once that is done."""
        target, numbers = Rows(output), Rows(graph.numbers)

        def step(member: Member, first: int, count: int, messages: int) -> None:
            self._after(count, messages, target[first], numbers[first])
            member.lap("dense")

        return step, []

    def reverse(self, graph: Graph, adjoint: Tensor, saved: list[Tensor], multipliers: None) -> tuple[TileStep, None]:
        """What gives each tile's dE/d messages, and dE/d multipliers once that is done."""
        source, numbers = Rows(adjoint), Rows(graph.numbers)

        def step(member: Member, first: int, count: int, messages: int) -> None:
            self._transposed(count, source[first], messages, numbers[first])
            member.lap("dense")

        return step, None


class ProductUpdate:
    """output += product(multipliers · after(messages)), with `LinearUpdate`'s methods."""

    def __init__(self, after: Linear, product: Product) -> None:
        self._product, dtype = product, product.weights.dtype
        self._after, self._after_transposed = linear_kernel(after), linear_kernel(after, transposed=True)
        self._linear = linear_kernel(product.linear, accumulate=True)
        self._linear_transposed = linear_kernel(product.linear, transposed=True)
        self._forward = load_kernel(generate_contraction, dtype_name(dtype), product.spec).call
        self._reverse = load_kernel(generate_contraction_reverse, dtype_name(dtype), product.spec).call
        self._width = width(product.spec.inputs)
        self._wide_bytes, self._narrow_bytes = (
            TILE * dtype.itemsize * n for n in (self._width, width(product.spec.outputs))
        )
        self._coefficients: dict[int, np.ndarray] = {}  # of the elements seen so far
        self._addresses = np.zeros(ATOMIC_NUMBERS, np.int64)

    def _coefficient_addresses(self, graph: Graph) -> int:
        for number in graph.composition.keys() - self._coefficients.keys():
            values = self._product.coefficients(torch.tensor(number)).detach().numpy()
            packed = pack_coefficients(values, host_target().vector_bytes // values.itemsize)
            self._coefficients[number] = aligned(packed, values.dtype)
            self._addresses[number] = self._coefficients[number].ctypes.data
        return self._addresses.ctypes.data

    def forward(self, graph: Graph, output: Tensor, multipliers: Tensor) -> tuple[TileStep, list[Tensor]]:
        kept, coefficients = (
            graph.workspace.empty((graph.owned, self._width), output.dtype),
            self._coefficient_addresses(graph),
        )
        inputs, factors, target, numbers = map(Rows, (kept, multipliers, output, graph.numbers))

        def step(member: Member, first: int, count: int, messages: int) -> None:
            products = member.scratch("products", self._narrow_bytes)
            self._after(count, messages, inputs[first], numbers[first])
            member.lap("dense")
            self._forward(count, numbers[first], coefficients, inputs[first], factors[first], products)
            member.lap("kernels")
            self._linear(count, products, target[first], numbers[first])
            member.lap("dense")

        return step, [kept]

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], multipliers: Tensor
    ) -> tuple[TileStep, Tensor]:
        by_multiplier, coefficients = torch.zeros_like(multipliers), self._coefficient_addresses(graph)
        inputs, factors, sums, source, numbers = map(
            Rows, (saved[0], multipliers, by_multiplier, adjoint, graph.numbers)
        )

        def step(member: Member, first: int, count: int, messages: int) -> None:
            by_product, by_input = (
                member.scratch("products", self._narrow_bytes),
                member.scratch("inputs", self._wide_bytes),
            )
            self._linear_transposed(count, source[first], by_product, numbers[first])
            member.lap("dense")
            self._reverse(
                count, numbers[first], coefficients, inputs[first], factors[first], by_product, by_input, sums[first]
            )
            member.lap("kernels")
            self._after_transposed(count, by_input, messages, numbers[first])
            member.lap("dense")

        return step, by_multiplier
