"""Attention on generated kernels. Between the passes it keeps two numbers per atom and head, beside its inputs."""

import torch
from torch import Tensor

from gpcalc.backends.cpu.private_sums import sum_to_senders
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import dtype_name
from gpcalc.kernels.cpu.attention import SCRATCH_ROWS, generate_attention, generate_attention_reverse
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.runtime.team import Member

_GRAIN, _LONGEST_RUN = 32, 768  # receivers


class FusedAttention:
    """One call. All tensors have one dtype, float32 or float64."""

    def __init__(self, query: Tensor, pairs: Tensor, bias: Tensor, gain: Tensor, graph: Graph) -> None:
        scale = query.new_tensor([query.shape[2] ** -0.5])
        self._inputs = [tensor.detach().contiguous() for tensor in (query, pairs, bias, gain, scale)]
        self._graph, self._dtype = graph, dtype_name(query.dtype)
        self._spec = AttentionSpec(query.shape[1], query.shape[2], pairs.shape[2] - query.shape[2])
        self._runs = graph.workspace.team.split(range(graph.owned), _GRAIN, _LONGEST_RUN)

    def _operands(self, member: Member, run: range, statistics: Tensor) -> list[int]:
        tensors = self._graph.edge_starts, self._graph.senders32, *self._inputs, *statistics
        scratch = member.scratch("heads", SCRATCH_ROWS * self._spec.heads * statistics.element_size())
        return [run.start, run.stop, *(tensor.data_ptr() for tensor in tensors), scratch]

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and [2, owned, heads]: the rows' maxima and inverse sums."""
        query, kernel = self._inputs[0], load_kernel(generate_attention, self._dtype, self._spec).call
        output = query.new_empty(*query.shape[:2], self._spec.value_width)
        statistics = query.new_empty(2, *query.shape[:2])

        def sweep(member: Member, run: range) -> None:
            kernel(*self._operands(member, run, statistics), output.data_ptr())
            member.lap("kernels")

        self._graph.workspace.team.run(sweep, self._runs)
        return output, statistics

    def reverse(self, adjoint: Tensor, statistics: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradients for query, pairs, bias and gain."""
        kernel = load_kernel(generate_attention_reverse, self._dtype, self._spec).call
        query, pairs, bias, gain, _ = self._inputs
        by_query, by_bias, by_gain = map(torch.empty_like, (query, bias, gain))
        by_pairs, tensors = torch.zeros_like(pairs), (adjoint.contiguous(), by_query, by_bias, by_gain)

        def sweep(member: Member, run: range, sums: tuple[int, int]) -> None:
            kernel(*self._operands(member, run, statistics), *(tensor.data_ptr() for tensor in tensors), *sums)
            member.lap("kernels")

        sum_to_senders(sweep, self._runs, by_pairs.flatten(1), self._graph)
        return by_query, by_pairs, by_bias, by_gain
