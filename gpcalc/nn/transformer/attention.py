"""Multi-head attention of each atom over its neighbours."""

from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.errors import InputError
from gpcalc.graph.fuser import AttentionInputs, FusedAttention
from gpcalc.graph.graph import Graph
from gpcalc.nn.transformer.edge_terms import edge_terms
from gpcalc.nn.transformer.plain_attention import plain_attention, widened

_STORED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    graph: Graph,
    *,
    bias: Tensor | None = None,
    envelope: Tensor | None = None,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """Let each owned atom attend to its neighbours.

    For each atom and head, the result is Σ_edges envelope · softmax(query·key / √width + bias + log envelope) · value.
    An atom with no neighbour gets zeros. Keys and values cross ranks in one exchange, so every rank must call it.

    Args:
        query: `[owned, heads, key width]`, in a floating-point dtype of 16 bits or more.
        key: `[owned, heads, key width]`, in the same dtype.
        value: `[owned, heads, value width]`, in the same dtype.
        graph: The graph that the model was called with.
        bias: `[edges, heads]`, added to the logits.
        envelope: `[edges]`, falling to zero at the cutoff. It keeps the result continuous when an edge comes or goes.
        dropout: The share of the weights that is dropped. Which ones does not depend on the number of ranks.
        seed: Chooses the dropped weights. It is needed with `dropout`, and must be the same on every rank.

    Returns:
        `[owned, heads, value width]`.
    """
    check_shapes(query, key, value, graph)
    if query.dtype not in _STORED_DTYPES or not query.dtype == key.dtype == value.dtype:
        found = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise InputError(f"query, key and value need one dtype of 16 bits or more (see attend_float8), not {found}")
    biases, gains = edge_terms(graph, widened(query[:0]), bias, envelope, dropout, seed)
    keys_and_values = graph.exchange(torch.cat([key, value], dim=2))
    if graph.workspace.fused:
        return _Fused.apply(query, keys_and_values, biases, gains, graph.without_chain())
    return plain_attention(query, keys_and_values, biases, gains, graph.senders, graph.receivers)


def check_shapes(query: Tensor, key: Tensor, value: Tensor, graph: Graph) -> None:
    """Raise unless all three have one row for each owned atom, the same heads, and no empty dimension."""
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    fitting = query.dim() == value.dim() == 3 and key.shape == query.shape and value.shape[:2] == query.shape[:2]
    if not fitting or len(query) != graph.owned or 0 in (*query.shape[1:], value.shape[2]):
        raise InputError(
            f"query, key and value must be [{graph.owned} owned atoms, heads, width], with one width for query "
            f"and key, but are {shapes}"
        )


def fused_attention(*inputs: Tensor, graph: Graph) -> FusedAttention:
    """One call on the `AttentionInputs`, with narrow ones widened to float32."""
    return graph.workspace.fuser.attention(graph, AttentionInputs._make(map(widened, inputs)))


class _Fused(torch.autograd.Function):
    """Narrow inputs are kept as they are stored, and widened only while a kernel runs."""

    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, keys_and_values: Tensor, biases: Tensor, gains: Tensor, graph: Graph
    ) -> Tensor:
        output, statistics = fused_attention(queries, keys_and_values, biases, gains, graph=graph).forward()
        ctx.graph = graph
        ctx.save_for_backward(queries, keys_and_values, biases, gains, statistics)
        return output.to(queries.dtype)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, statistics = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return *fused_attention(*inputs, graph=ctx.graph).reverse(widened(grad_output), statistics), None
        # The caller will differentiate this pass, and an opaque one would silently drop second-order terms.
        aliases = AttentionInputs._make(tensor.view_as(tensor).requires_grad_() for tensor in inputs)
        output = plain_attention(*aliases, ctx.graph.senders, ctx.graph.receivers)
        return *torch.autograd.grad(output, aliases, grad_output, create_graph=True), None


class NeighbourAttention(nn.Module):
    """A layer of attention: a linear map to queries, keys and values, then `attend`, then another linear map.

    Args:
        width: The number of features of an atom, in the input and in the output.
        heads: The number of heads. It must divide `width`.
        dropout: The share of the weights that is dropped in training mode. Each call drops other ones.
        seed: Together with the number of such calls so far, it chooses the dropped weights.
    """

    draws: Tensor

    def __init__(self, width: int, heads: int, dropout: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"heads must divide the width, {width}, but is {heads}")
        self.heads = heads
        self.dropout = dropout
        self.seed = seed
        self.project = nn.Linear(width, 3 * width, bias=False)
        self.merge = nn.Linear(width, width, bias=False)
        self.register_buffer("draws", torch.tensor(0))

    def forward(self, rows: Tensor, graph: Graph, bias: Tensor | None = None, envelope: Tensor | None = None) -> Tensor:
        """From `[owned, width]` to `[owned, width]`. `bias` and `envelope` are those of `attend`."""
        query, key, value = self.project(rows).unflatten(1, (3, self.heads, -1)).unbind(1)
        dropout = self.dropout if self.training else 0.0
        seed = None
        if dropout:
            seed = self.seed * 2**32 + int(self.draws)
            self.draws += 1
        output = attend(query, key, value, graph, bias=bias, envelope=envelope, dropout=dropout, seed=seed)
        return self.merge(output.flatten(1))
