"""Multi-head attention of each atom over its neighbours."""

from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.backends.cpu.attention import FusedAttention
from gpcalc.backends.gpu.attention import device_attention
from gpcalc.errors import InputError
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import runs_triton
from gpcalc.nn.transformer.edge_terms import edge_terms
from gpcalc.nn.transformer.plain_attention import plain_attention, widened

_STORED_DTYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def attend(
    query: Tensor,  # [owned, heads, key width]
    key: Tensor,  # [owned, heads, key width]
    value: Tensor,  # [owned, heads, value width]
    graph: Graph,
    *,
    bias: Tensor | None = None,  # [edges, heads]
    envelope: Tensor | None = None,  # [edges], falling to zero at the cutoff
    dropout: float = 0.0,
    seed: int | None = None,
) -> Tensor:
    """Σ_edges envelope · softmax(query·key / √width + bias + log envelope) · value, for each owned atom and head.

    Keys and values cross ranks in one exchange, so every rank must call it. An atom with no neighbour gets zeros.
    """
    check_shapes(query, key, value, graph)
    if query.dtype not in _STORED_DTYPES or not query.dtype == key.dtype == value.dtype:
        found = f"{query.dtype}, {key.dtype} and {value.dtype}"
        raise InputError(f"query, key and value need one dtype of 16 bits or more (see attend_float8), not {found}")
    offsets, gains = edge_terms(graph, widened(query[:0]), bias, envelope, dropout, seed)
    pairs = graph.exchange(torch.cat([key, value], dim=2))
    if graph.workspace.fused:
        return _Fused.apply(query, pairs, offsets, gains, graph.without_chain())
    return plain_attention(query, pairs, offsets, gains, graph.senders, graph.receivers)


def check_shapes(query: Tensor, key: Tensor, value: Tensor, graph: Graph) -> None:
    shapes = [tuple(tensor.shape) for tensor in (query, key, value)]
    fitting = all(
        len(shape) == 3 and shape[:2] == (graph.owned, *shapes[0][1:2]) and all(shape[1:]) for shape in shapes
    )
    if not fitting or shapes[0] != shapes[1]:
        raise InputError(
            f"query, key and value must be [{graph.owned} owned atoms, heads, width], with one width for query "
            f"and key, but are {shapes}"
        )


def fused_attention(*inputs: Tensor, graph: Graph) -> Any:
    """One call on the query, pairs, offsets and gains, with `forward` and `reverse`."""
    form: Any = device_attention if runs_triton(inputs[0].device) else FusedAttention
    return form(*inputs, graph)


class _Fused(torch.autograd.Function):
    """Narrow inputs are kept as they are stored, and widened only while a kernel runs."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, pairs: Tensor, offsets: Tensor, gains: Tensor, graph: Graph) -> Tensor:
        output, statistics = fused_attention(widened(query), widened(pairs), offsets, gains, graph=graph).forward()
        ctx.graph = graph
        ctx.save_for_backward(query, pairs, offsets, gains, statistics)
        return output.to(query.dtype)

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, statistics = ctx.saved_tensors
        if torch.is_grad_enabled():  # an opaque reverse pass would silently drop second-order terms
            query, pairs, offsets, gains = aliases = [tensor.view_as(tensor).requires_grad_() for tensor in inputs]
            output = plain_attention(query, pairs, offsets, gains, ctx.graph.senders, ctx.graph.receivers)
            return *torch.autograd.grad(output, aliases, adjoint, create_graph=True), None
        return *fused_attention(*map(widened, inputs), graph=ctx.graph).reverse(widened(adjoint), statistics), None


class NeighbourAttention(nn.Module):
    """[owned, width] → [owned, width]: `attend` between linear maps.

    In training mode each call drops other edges. They follow from `seed` and the number of such calls so far.
    """

    draws: Tensor

    def __init__(self, width: int, heads: int, dropout: float = 0.0, seed: int = 0) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            raise InputError(f"heads must divide the width, {width}, but is {heads}")
        self.heads, self.dropout, self.seed = heads, dropout, seed
        self.project, self.merge = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.register_buffer("draws", torch.tensor(0))

    def forward(self, rows: Tensor, graph: Graph, bias: Tensor | None = None, envelope: Tensor | None = None) -> Tensor:
        query, key, value = self.project(rows).unflatten(1, (3, self.heads, -1)).unbind(1)
        dropout, seed = self.dropout * self.training, None
        if dropout:
            seed = self.seed * 2**32 + int(self.draws)
            self.draws += 1
        output = attend(query, key, value, graph, bias=bias, envelope=envelope, dropout=dropout, seed=seed)
        return self.merge(output.flatten(1))
