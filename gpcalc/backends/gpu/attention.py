"""Attention on a GPU. It runs on Triton kernels, or in plain torch where those fail their check."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from gpcalc.backends.gpu.selfcheck import checked, sample, trial_degrees
from gpcalc.graph.fuser import AttentionInputs, FusedAttention
from gpcalc.graph.graph import Graph
from gpcalc.kernels.gpu.attention import generate_attention, generate_attention_reverse
from gpcalc.kernels.gpu.compiler import Generator, load_kernel
from gpcalc.kernels.ops.attention import AttentionSpec
from gpcalc.kernels.signature import dtype_name
from gpcalc.nn.recompute import pull_back
from gpcalc.nn.transformer.plain_attention import plain_attention

_Form = Callable[[AttentionInputs, Tensor, Tensor], FusedAttention]  # takes the inputs, edge starts and senders


def _spec(inputs: AttentionInputs) -> AttentionSpec:
    _, heads, key_width = inputs.queries.shape
    return AttentionSpec(heads, key_width, value_width=inputs.keys_and_values.shape[2] - key_width)


class _Kernels:
    """The statistics are [2, owned, heads]: the largest logit of each softmax, and the inverse of its sum."""

    def __init__(self, inputs: AttentionInputs, edge_starts: Tensor, senders: Tensor) -> None:
        self._inputs = inputs
        self._spec = _spec(inputs)
        self._arrays = {"edge_starts": edge_starts, "senders": senders, **inputs._asdict()}

    def _launch(self, generator: Generator, statistics: Tensor, **arrays: Tensor) -> None:
        kernel = load_kernel(generator, dtype_name(statistics.dtype), self._spec)
        maxima, inverses = statistics
        kernel(len(maxima), maxima=maxima, inverses=inverses, **self._arrays, **arrays)

    def forward(self) -> tuple[Tensor, Tensor]:
        queries = self._inputs.queries
        output = queries.new_empty(len(queries), self._spec.heads, self._spec.value_width)
        statistics = queries.new_empty(2, len(queries), self._spec.heads)
        self._launch(generate_attention, statistics, outputs=output)
        return output, statistics

    def reverse(self, grad_output: Tensor, statistics: Tensor) -> AttentionInputs:
        gradients = AttentionInputs._make(torch.zeros_like(tensor) for tensor in self._inputs)
        self._launch(
            generate_attention_reverse,
            statistics,
            grad_outputs=grad_output.contiguous(),
            grad_queries=gradients.queries,
            grad_keys_and_values=gradients.keys_and_values,
            grad_biases=gradients.biases,
            grad_gains=gradients.gains,
        )
        return gradients


class _Plain:
    """It keeps no statistics, and computes everything again in reverse."""

    def __init__(self, inputs: AttentionInputs, edge_starts: Tensor, senders: Tensor) -> None:
        self._inputs = inputs
        self._attend = partial(plain_attention, senders=senders, receivers=torch.repeat_interleave(edge_starts.diff()))

    def forward(self) -> tuple[Tensor, Tensor]:
        return self._attend(*self._inputs), self._inputs.queries.new_empty(0)

    def reverse(self, grad_output: Tensor, statistics: Tensor) -> AttentionInputs:
        return AttentionInputs._make(pull_back(self._attend, self._inputs, grad_output))


def _trial(like: AttentionInputs, form: _Form) -> list[Tensor]:
    """The output and gradients on a made-up graph, with the heads and widths of `like`."""
    queries = like.queries
    degrees = trial_degrees()
    atoms = len(degrees)
    edge_starts = torch.tensor([0, *degrees]).cumsum(0).to(queries.device)
    senders = (torch.arange(sum(degrees), dtype=torch.int32) % atoms).to(queries.device)
    inputs = AttentionInputs(
        queries=sample(queries, atoms, *queries.shape[1:], seed=0),
        keys_and_values=sample(queries, atoms, *like.keys_and_values.shape[1:], seed=1),
        biases=sample(queries, len(senders), queries.shape[1], seed=2),
        gains=sample(queries, len(senders), queries.shape[1], seed=3),
    )
    attention = form(inputs, edge_starts, senders)
    output, statistics = attention.forward()
    return [output, *attention.reverse(sample(queries, *output.shape, seed=4), statistics)]


def checked_attention(graph: Graph, inputs: AttentionInputs) -> FusedAttention:
    """One call of attention."""
    inputs = AttentionInputs._make(tensor.detach().contiguous() for tensor in inputs)
    kernels: _Form = _Kernels
    plain: _Form = _Plain
    form = checked("attention", (_spec(inputs), inputs.queries.dtype), kernels, plain, partial(_trial, inputs))
    return form(inputs, graph.edge_starts, graph.senders32)
