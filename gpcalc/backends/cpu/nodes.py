"""A gate followed by linear maps, run tile by tile so that the gate's output never leaves the cache."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.gate import generate_gate
from gpcalc.kernels.cpu.linear import MOST_ROWS, LinearKernel
from gpcalc.kernels.cpu.norm import generate_norm
from gpcalc.kernels.irreps import width
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.runtime.team import Member

GRAIN = 12  # rows that the linear kernel takes at once
_TILE = MOST_ROWS


class Rows:
    """`rows[i]` is the address of a contiguous tensor's row i. The tensor stays alive with it."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._start = tensor, tensor.data_ptr()
        self._stride = tensor.shape[1:].numel() * tensor.element_size()

    def __getitem__(self, row: int) -> int:
        return self._start + row * self._stride


def linear_kernel(linear: Linear, transposed: bool = False, accumulate: bool = False) -> LinearKernel:
    spec, dtype = linear.spec, dtype_name(linear.matrices[0].dtype)
    by_pair = {pair: matrix.detach().numpy() for pair, matrix in zip(spec.pairs, linear.matrices, strict=True)}
    bias, slots = (None if tensor is None else tensor.detach().numpy() for tensor in (linear.bias, linear.slots))
    if transposed:
        spec, by_pair, bias = spec.transposed, {(o, i): m.swapaxes(-1, -2) for (i, o), m in by_pair.items()}, None
    return LinearKernel(spec, [by_pair[pair] for pair in spec.pairs], dtype, accumulate, bias, slots)


class _FusedGate:
    """On addresses of a tile's rows."""

    def __init__(self, gate: Gate, dtype: torch.dtype) -> None:
        name, wide = dtype_name(dtype), width(gate.spec.inputs)
        self._forward, self._reverse = (load_kernel(generate_gate, name, gate.spec, way).call for way in (False, True))
        self._tile_bytes = _TILE * wide * dtype.itemsize
        self._weights = [] if gate.norm is None else [gate.norm.metric, gate.norm.gain.detach()]
        self._norms = [load_kernel(generate_norm, name, wide, way).call for way in (False, True) if gate.norm]

    def _normed(self, member: Member, rows: int, source: int) -> int:
        if not self._norms:
            return source
        normed = member.scratch("normed", self._tile_bytes)
        self._norms[0](rows, source, *map(Tensor.data_ptr, self._weights), normed)
        return normed

    def forward(self, member: Member, rows: int, source: int) -> int:
        hidden = self.scratch(member)
        self._forward(rows, self._normed(member, rows, source), hidden)
        return hidden

    def scratch(self, member: Member) -> int:
        return member.scratch("hidden", self._tile_bytes)

    def reverse(self, member: Member, rows: int, source: int, adjoint: int, gradient: int) -> None:
        self._reverse(rows, self._normed(member, rows, source), adjoint, gradient)
        if self._norms:
            self._norms[1](rows, source, *map(Tensor.data_ptr, self._weights), gradient)


class GatedLinears:
    def __init__(self, gate: Gate | None, linears: Sequence[Linear]) -> None:
        self._gate = None if gate is None else _FusedGate(gate, linears[0].matrices[0].dtype)
        self._linears = [linear_kernel(linear) for linear in linears]
        self._transposes = [linear_kernel(linear, True, accumulate=n > 0) for n, linear in enumerate(linears)]

    def forward(self, features: Tensor, outputs: Sequence[Tensor], graph: Graph) -> None:
        """Fill the leading rows of `outputs`, one for each of the first linear maps."""
        source, numbers, gate = Rows(features), Rows(graph.numbers), self._gate
        targets = list(zip(self._linears, map(Rows, outputs), strict=False))

        def work(member: Member, tile: range) -> None:
            first, rows = tile.start, len(tile)
            hidden = source[first] if gate is None else gate.forward(member, rows, source[first])
            for linear, target in targets:
                linear(rows, hidden, target[first], numbers[first])
            member.lap("dense")

        _run_on_tiles(work, graph)

    def reverse(self, features: Tensor, adjoints: Sequence[Tensor], graph: Graph) -> Tensor:
        gradient = graph.workspace.empty(features.shape, features.dtype)
        source, target, numbers, gate = Rows(features), Rows(gradient), Rows(graph.numbers), self._gate
        parts = list(zip(self._transposes, map(Rows, adjoints), strict=True))

        def work(member: Member, tile: range) -> None:
            first, rows = tile.start, len(tile)
            hidden = target[first] if gate is None else gate.scratch(member)
            for transpose, adjoint in parts:
                transpose(rows, adjoint[first], hidden, numbers[first])
            if gate is not None:
                gate.reverse(member, rows, source[first], hidden, target[first])
            member.lap("dense")

        _run_on_tiles(work, graph)
        return gradient


def _run_on_tiles(work: Callable[[Member, range], None], graph: Graph) -> None:
    team = graph.workspace.team
    team.run(work, team.split(range(graph.owned), 4 * GRAIN, _TILE))
