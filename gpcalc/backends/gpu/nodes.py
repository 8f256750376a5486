"""Gates and linear maps, tile by tile, with `GatedLinears`' methods."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpcalc.backends.gpu import tiles
from gpcalc.backends.gpu.selfcheck import pull_back
from gpcalc.graph.graph import Graph
from gpcalc.kernels.irreps import SCALAR, width
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.linear import Linear, split_blocks


class DeviceLinear:
    """A map that depends on the element costs one product for each element present, and gathers no matrices."""

    def __init__(self, linear: Linear, transposed: bool = False) -> None:
        self._spec = linear.spec.transposed if transposed else linear.spec
        pairs = zip(linear.spec.pairs, (matrix.detach() for matrix in linear.matrices), strict=True)
        self._matrices = {(o, i): matrix.mT for (i, o), matrix in pairs} if transposed else dict(pairs)
        self._bias = None if transposed or linear.bias is None else linear.bias.detach()
        self._slots = None if linear.slots is None else linear.slots.tolist()

    def __call__(self, values: Tensor, rows: slice, graph: Graph, into: Tensor | None = None) -> Tensor:
        """The map of the atoms `rows`' `values`, added to `into`."""
        into = values.new_zeros(len(values), width(self._spec.outputs)) if into is None else into
        # As [component, atom, channel], blocks are multiplied where they lie.
        sources = [block.transpose(0, 1) for block in split_blocks(self._spec.inputs, values)]
        targets = [block.transpose(0, 1) for block in split_blocks(self._spec.outputs, into)]
        for (source, target), matrix in self._matrices.items():
            if self._slots is None:
                targets[target] += sources[source] @ matrix
                continue
            for number in graph.composition:
                chosen = (graph.numbers[rows] == number)[:, None].to(values.dtype)
                targets[target].addcmul_(sources[source] @ matrix[self._slots[number]], chosen)
        if self._bias is not None:
            targets[[block.irrep for block in self._spec.outputs].index(SCALAR)] += self._bias
        return into


class DeviceNodes:
    def __init__(self, gate: Gate | None, linears: Sequence[Linear]) -> None:
        self._gate, self._linears = gate, [DeviceLinear(linear) for linear in linears]
        self._transposes = [DeviceLinear(linear, transposed=True) for linear in linears]

    def forward(self, features: Tensor, outputs: Sequence[Tensor], graph: Graph) -> None:
        for rows in tiles(range(graph.owned)):
            hidden = features[rows] if self._gate is None else self._gate(features[rows])
            for linear, output in zip(self._linears, outputs, strict=False):
                linear(hidden, rows, graph, output[rows].zero_())

    def reverse(self, features: Tensor, adjoints: Sequence[Tensor], graph: Graph) -> Tensor:
        gradient = torch.empty_like(features)
        for rows in tiles(range(graph.owned)):
            by_hidden = None
            for transpose, adjoint in zip(self._transposes, adjoints, strict=True):
                by_hidden = transpose(adjoint[rows], rows, graph, by_hidden)
            assert by_hidden is not None
            gradient[rows] = by_hidden if self._gate is None else pull_back(self._gate, [features[rows]], by_hidden)[0]
        return gradient
