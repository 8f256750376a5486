"""The switch between a layer's plain form and its fused one, and the fused form's place in autograd."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import Workspace


class FusedForm(Protocol):
    def forward(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
        """The output, and what `reverse` needs besides the inputs."""

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], vectors: Tensor, /, *inputs: Any
    ) -> Sequence[Tensor | None]:
        """The gradients for the vectors and each input."""


class _Made(NamedTuple):
    """A fused form, and the weights that it was made from."""

    form: FusedForm
    identities: list[tuple[int, int]]  # address and version
    values: list[Tensor]  # none for a sealed layer


class Fusable(nn.Module):
    """A layer of a graph and some per-atom inputs. The fused form gives first derivatives in the inputs and the
    edge vectors, and nothing else."""

    def __init__(self) -> None:
        super().__init__()
        self._fused: _Made | None = None
        self.sealed = False  # whether its owner promises never to write to a weight's `.data`

    def plain(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def fuse(self) -> FusedForm:
        raise NotImplementedError

    def fused(self, workspace: Workspace, weights: list[Tensor] | None = None) -> FusedForm:
        """The fused form, made again if the weights have changed.

        A write through `.data` or NumPy leaves no trace but the values, so those are compared unless it is sealed.
        """
        tensors = [*(weights or self.parameters()), *([] if self.sealed else self.buffers())]
        identities = [(tensor.data_ptr(), tensor._version) for tensor in tensors]
        made = self._fused
        if made is None or made.identities != identities or not all(map(torch.equal, made.values, tensors)):
            values = [] if self.sealed else [tensor.detach().clone() for tensor in tensors]
            made = self._fused = _Made(self.fuse(), identities, values)
        return made.form

    def forward(self, graph: Graph, *inputs: Tensor | None) -> Tensor:
        weights: list[Tensor] = list(self.parameters())
        training = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if training or not graph.workspace.fused:
            return self.plain(graph, graph.vectors, *inputs)
        tensors = (None if tensor is None else tensor.contiguous() for tensor in (graph.vectors, *inputs))
        output, token = _Fused.apply(self, self.fused(graph.workspace, weights), graph, graph.chain.token, *tensors)
        if token.requires_grad:
            graph.chain.token = token
        return output

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fused": None}


def _detached(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


class _Fused(torch.autograd.Function):
    """Its tensors are the edge vectors and then the layer's inputs."""

    @staticmethod
    def forward(
        ctx: Any, layer: Fusable, form: FusedForm, graph: Graph, token: Tensor, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        output, saved = form.forward(graph, *_detached(tensors))
        ctx.layer, ctx.form, ctx.graph, ctx.chain = layer, form, graph.without_chain(), graph.chain.weakly()
        ctx.count = len(tensors)
        ctx.save_for_backward(*tensors, *saved)
        return output, token.clone()

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor, token: Tensor) -> tuple[Tensor | None, ...]:
        kept = list(ctx.saved_tensors)
        tensors, saved = kept[: ctx.count], kept[ctx.count :]
        if torch.is_grad_enabled():
            graph = copy.copy(ctx.graph)
            graph.chain = ctx.chain()
            gradients = _differentiable_reverse(ctx.layer, graph, adjoint, tensors)
        else:
            gradients = ctx.form.reverse(ctx.graph, adjoint.contiguous(), saved, *_detached(tensors))
        return None, None, None, token, *gradients


def _differentiable_reverse(layer: Fusable, graph: Graph, adjoint: Tensor, tensors: list[Any]) -> list[Tensor | None]:
    """Differentiate the plain form: an opaque reverse pass would silently drop second-order terms."""
    # Aliases make these partial derivatives: the inputs themselves depend on the vectors.
    aliases: list[Any] = [x if x is None else x.view_as(x).requires_grad_() for x in (graph.chain.token, *tensors)]
    graph.chain.token = aliases[0]
    outputs = [layer.plain(graph, *aliases[1:]), graph.chain.token]
    present, adjoints = [x for x in aliases if x is not None], [adjoint, torch.ones_like(aliases[0])]
    found = iter(torch.autograd.grad(outputs, present, adjoints, create_graph=True, allow_unused=True))
    return [None if alias is None else next(found) for alias in aliases][1:]
