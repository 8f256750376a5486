"""Attention on Triton kernels, with `FusedAttention`'s methods."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gpcalc.backends.gpu.selfcheck import checked, pull_back, sample
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.gpu.attention import generate_attention, generate_attention_reverse
from gpcalc.kernels.gpu.compiler import load_kernel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.nn.transformer.plain_attention import plain_attention


class _Form:
    def __init__(self, inputs: Sequence[Tensor], starts: Tensor, senders: Tensor) -> None:
        self._inputs, self._edges = [tensor.detach().contiguous() for tensor in inputs], (starts, senders)


class _Kernels(_Form):
    def _launch(self, reverse: bool, statistics: Tensor, *arrays: Tensor) -> None:
        query, generator = self._inputs[0], generate_attention_reverse if reverse else generate_attention
        kernel = load_kernel(generator, dtype_name(query.dtype), _spec(*self._inputs[:2]))
        kernel(len(query), *self._edges, *self._inputs, *statistics, *arrays)

    def forward(self) -> tuple[Tensor, Tensor]:
        query, spec = self._inputs[0], _spec(*self._inputs[:2])
        output, statistics = query.new_empty(*query.shape[:2], spec.value_width), query.new_empty(2, *query.shape[:2])
        self._launch(False, statistics, output)
        return output, statistics

    def reverse(self, adjoint: Tensor, statistics: Tensor) -> Sequence[Tensor]:
        by_query, by_pairs, by_bias, by_gain = map(torch.zeros_like, self._inputs)
        self._launch(True, statistics, adjoint.contiguous(), by_query, by_bias, by_gain, by_pairs)
        return by_query, by_pairs, by_bias, by_gain


class _Plain(_Form):
    def _attend(self, query: Tensor, pairs: Tensor, bias: Tensor, gain: Tensor) -> Tensor:
        starts, senders = self._edges
        return plain_attention(query, pairs, bias, gain, senders, torch.repeat_interleave(starts.diff()))

    def forward(self) -> tuple[Tensor, Tensor]:
        return self._attend(*self._inputs), self._inputs[0].new_empty(0)

    def reverse(self, adjoint: Tensor, statistics: Tensor) -> Sequence[Tensor]:
        return pull_back(self._attend, self._inputs, adjoint)


def _spec(query: Tensor, pairs: Tensor) -> AttentionSpec:
    return AttentionSpec(query.shape[1], query.shape[2], pairs.shape[2] - query.shape[2])


def _trial(query: Tensor, pairs: Tensor, form: type[_Kernels | _Plain]) -> list[Tensor]:
    starts, senders = torch.tensor([0, 3, 3, 5]), torch.tensor([2, 1, 2, 0, 1], dtype=torch.int32)
    shapes = (3, *query.shape[1:]), (3, *pairs.shape[1:]), *[(len(senders), query.shape[1])] * 2
    inputs = [sample(query, *shape, seed=seed) for seed, shape in enumerate(shapes)]
    attention = form(inputs, starts.to(query.device), senders.to(query.device))
    output, statistics = attention.forward()
    return [output, *attention.reverse(sample(query, *output.shape, seed=4), statistics)]


def device_attention(query: Tensor, pairs: Tensor, bias: Tensor, gain: Tensor, graph: Graph) -> _Kernels | _Plain:
    forms: list[type[_Kernels | _Plain]] = [_Kernels, _Plain]
    form = checked("attention", (_spec(query, pairs), query.dtype), forms[0], forms[1], partial(_trial, query, pairs))
    return form((query, pairs, bias, gain), graph.edge_starts, graph.senders32)
