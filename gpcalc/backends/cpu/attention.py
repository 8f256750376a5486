"""Attention on the CPU. Between the passes it keeps two numbers per atom and head, beside its inputs."""

import torch
from torch import Tensor

from gpcalc.backends.cpu.private_sums import SenderSums, sum_to_senders
from gpcalc.graph.fuser import AttentionInputs
from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.attention import SCRATCH_ROWS, generate_attention, generate_attention_reverse
from gpcalc.kernels.cpu.compiler import Generator, load_kernel
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import TileBuffer, dtype_name
from gpcalc.runtime.team import Member

_GRAIN = 32  # receivers
_LONGEST_RUN = 768


class CpuAttention:
    """One call, which follows `graph.fuser.FusedAttention`.

    The statistics are [2, owned, heads]: the largest logit of each softmax, and the inverse of its sum.
    """

    def __init__(self, graph: Graph, inputs: AttentionInputs) -> None:
        self._graph = graph
        self._inputs = AttentionInputs._make(tensor.detach().contiguous() for tensor in inputs)
        _, heads, key_width = inputs.queries.shape
        self._spec = AttentionSpec(heads, key_width, value_width=inputs.keys_and_values.shape[2] - key_width)
        self._runs = graph.workspace.team.split(range(graph.owned), grain=_GRAIN, longest=_LONGEST_RUN)

    def _kernel(self, generator: Generator, statistics: Tensor) -> Kernel:
        """With the arguments bound that both kernels have."""
        dtype = dtype_name(statistics.dtype)
        maxima, inverses = statistics
        return load_kernel(generator, dtype, self._spec).bind(
            edge_starts=self._graph.edge_starts,
            senders=self._graph.senders32,
            maxima=maxima,
            inverses=inverses,
            scratch=TileBuffer("heads", (SCRATCH_ROWS, self._spec.heads), dtype),
            **self._inputs._asdict(),
        )

    def forward(self) -> tuple[Tensor, Tensor]:
        queries = self._inputs.queries
        output = queries.new_empty(len(queries), self._spec.heads, self._spec.value_width)
        statistics = queries.new_empty(2, len(queries), self._spec.heads)
        kernel = self._kernel(generate_attention, statistics).bind(outputs=output)

        def work(member: Member, run: range) -> None:
            kernel(run.start, len(run), member.scratch)
            member.lap("kernels")

        self._graph.workspace.team.run(work, self._runs)
        return output, statistics

    def reverse(self, grad_output: Tensor, statistics: Tensor) -> AttentionInputs:
        gradients = AttentionInputs(
            queries=torch.empty_like(self._inputs.queries),
            keys_and_values=torch.zeros_like(self._inputs.keys_and_values),
            biases=torch.empty_like(self._inputs.biases),
            gains=torch.empty_like(self._inputs.gains),
        )
        kernel = self._kernel(generate_attention_reverse, statistics).bind(
            grad_outputs=grad_output.contiguous(),
            grad_queries=gradients.queries,
            grad_biases=gradients.biases,
            grad_gains=gradients.gains,
        )

        def work(member: Member, run: range, sums: SenderSums) -> None:
            complete = kernel.bind(grad_keys_and_values=sums.array, sum_rows=sums.rows)
            complete(run.start, len(run), member.scratch)
            member.lap("kernels")

        sum_to_senders(work, self._runs, gradients.keys_and_values, self._graph)
        return gradients
