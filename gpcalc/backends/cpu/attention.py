"""Attention on the CPU. Between the passes it keeps two numbers per atom and head, beside its inputs."""

import torch
from torch import Tensor

from gpcalc.backends.cpu.private_sums import summing_to_senders
from gpcalc.backends.cpu.replay import CpuReplay
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Plan, Rows, Tiling
from gpcalc.graph.fuser import AttentionInputs
from gpcalc.graph.graph import Graph
from gpcalc.kernels.cpu.attention import SCRATCH_ROWS, generate_attention, generate_attention_reverse
from gpcalc.kernels.cpu.compiler import Generator, load_kernel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import TileBuffer, dtype_name


class CpuAttention:
    """One call, which follows `graph.fuser.FusedAttention`.

    The statistics are [2, owned, heads]: the largest logit of each softmax, and the inverse of its sum.
    """

    def __init__(self, graph: Graph, inputs: AttentionInputs) -> None:
        self._graph = graph
        self._inputs = AttentionInputs._make(tensor.detach().contiguous() for tensor in inputs)
        _, heads, key_width = inputs.queries.shape
        self._spec = AttentionSpec(heads, key_width, value_width=inputs.keys_and_values.shape[2] - key_width)

    def _action(self, generator: Generator, statistics: Tensor, **arrays: Tensor) -> Action:
        """With the arguments added that both kernels have."""
        dtype = dtype_name(statistics.dtype)
        maxima, inverses = statistics
        shared: dict[str, Rows] = {
            "edge_starts": self._graph.edge_starts,
            "senders": self._graph.senders32,
            "maxima": maxima,
            "inverses": inverses,
            "scratch": TileBuffer("heads", (SCRATCH_ROWS, self._spec.heads), dtype),
        }
        return Action("kernels", load_kernel(generator, dtype, self._spec), shared | self._inputs._asdict() | arrays)

    def _run(self, action: Action) -> None:
        plan = Plan(self._graph.workspace, self._graph.halo.link)
        plan.sweep(range(self._graph.owned), [action], Tiling.RECEIVERS)
        replay = CpuReplay(plan, Placement(plan, results=[]))
        replay()

    def forward(self) -> tuple[Tensor, Tensor]:
        queries = self._inputs.queries
        output = queries.new_empty(len(queries), self._spec.heads, self._spec.value_width)
        statistics = queries.new_empty(2, len(queries), self._spec.heads)
        self._run(self._action(generate_attention, statistics, outputs=output))
        return output, statistics

    def reverse(self, grad_output: Tensor, statistics: Tensor) -> AttentionInputs:
        graph = self._graph
        gradients = AttentionInputs(
            queries=torch.empty_like(self._inputs.queries),
            keys_and_values=torch.zeros_like(self._inputs.keys_and_values),
            biases=torch.empty_like(self._inputs.biases),
            gains=torch.empty_like(self._inputs.gains),
        )
        action = self._action(
            generate_attention_reverse,
            statistics,
            grad_outputs=grad_output.contiguous(),
            grad_queries=gradients.queries,
            grad_biases=gradients.biases,
            grad_gains=gradients.gains,
        )
        edges = graph.edge_starts, graph.senders32, graph.host_starts
        threads = graph.workspace.team.size
        self._run(summing_to_senders(action, "grad_keys_and_values", gradients.keys_and_values, *edges, threads))
        return gradients
