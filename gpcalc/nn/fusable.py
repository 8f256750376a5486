"""The switch between a layer's plain form and its fused one, and the fused form's place in autograd."""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpcalc.graph.fuser import FusedForm, LayerGradients, LayerInputs
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import Workspace


class _Made(NamedTuple):
    """A fused form, and the weights that it was made from."""

    form: FusedForm
    weights: list[Tensor]
    identities: list[tuple[int, int]]  # each weight's address and version
    values: list[Tensor]  # copies of the weights; none for a sealed layer


class Fusable(nn.Module):
    """A layer that has a fused form. A subclass defines `plain`, and a back end supplies the rest.

    The fused form gives first derivatives with respect to the `LayerInputs`, and nothing else. So the plain form
    takes over when the weights need gradients, and when the reverse pass is itself differentiated.
    """

    def __init__(self) -> None:
        super().__init__()
        self._fused: _Made | None = None
        self.sealed = False  # whether its owner promises never to replace a weight, or to write to one's `.data`

    def plain(self, graph: Graph, inputs: LayerInputs) -> Tensor:
        """The layer in plain torch, which defines its result. It takes the edge vectors from `inputs`."""
        raise NotImplementedError

    def forward(self, graph: Graph, features: Tensor | None = None, multipliers: Tensor | None = None) -> Tensor:
        weights = self._weights()
        training = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if training or not graph.workspace.fused:
            return self.plain(graph, LayerInputs(graph.vectors, features, multipliers))
        form = self._form_for(weights, graph.workspace)
        tensors = [_contiguous(graph.vectors), _contiguous(features), _contiguous(multipliers)]
        output, token = _FusedCall.apply(self, form, graph, graph.chain.token, *tensors)
        if token.requires_grad:
            graph.chain.token = token
        return output

    def fused(self, workspace: Workspace) -> FusedForm:
        """The fused form. Asking for it before the first step compiles its kernels."""
        return self._form_for(self._weights(), workspace)

    def _weights(self) -> list[Tensor]:
        if not self.sealed:
            return [*self.parameters(), *self.buffers()]
        if self._fused is None:
            return list(self.parameters())
        return self._fused.weights  # walking the modules again would be a fair part of a small step

    def _form_for(self, weights: list[Tensor], workspace: Workspace) -> FusedForm:
        """The form that was made last, or a new one if the weights have changed since.

        A write through `.data` or NumPy leaves no trace but the values, so those are compared unless it is sealed.
        """
        identities = [(weight.data_ptr(), weight._version) for weight in weights]
        made = self._fused
        if made is None or made.identities != identities or not all(map(torch.equal, made.values, weights)):
            values = [] if self.sealed else [weight.detach().clone() for weight in weights]
            made = _Made(workspace.fuser.fuse(self), weights, identities, values)
            self._fused = made
        return made.form

    def __getstate__(self) -> dict[str, Any]:
        """Machine code cannot be pickled, so a copy makes its own fused form."""
        return super().__getstate__() | {"_fused": None}


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _detached(inputs: LayerInputs) -> LayerInputs:
    return LayerInputs._make(None if tensor is None else tensor.detach() for tensor in inputs)


class _FusedCall(torch.autograd.Function):
    """A fused form as one node of autograd.

    The form exchanges rows with other ranks, so the node also passes on the token of the graph's `Chain`, which makes
    all ranks run their reverse passes in the same order.
    """

    @staticmethod
    def forward(
        ctx: Any,
        layer: Fusable,
        form: FusedForm,
        graph: Graph,
        token: Tensor,
        vectors: Tensor,
        features: Tensor | None,
        multipliers: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        output, saved = form.forward(graph, _detached(LayerInputs(vectors, features, multipliers)))
        ctx.layer = layer
        ctx.form = form
        ctx.graph = graph.without_chain()
        ctx.chain = graph.chain.weakly()
        ctx.save_for_backward(vectors, features, multipliers, *saved)
        return output, token.clone()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, grad_token: Tensor) -> tuple[Tensor | None, ...]:
        vectors, features, multipliers, *saved = ctx.saved_tensors
        inputs = LayerInputs(vectors, features, multipliers)
        if torch.is_grad_enabled():  # the caller will differentiate this pass
            graph = copy.copy(ctx.graph)
            graph.chain = ctx.chain()
            gradients = _differentiable_reverse(ctx.layer, graph, inputs, grad_output)
        else:
            gradients = ctx.form.reverse(ctx.graph, _detached(inputs), saved, grad_output.contiguous())
        return None, None, None, grad_token, *gradients


def _differentiable_reverse(layer: Fusable, graph: Graph, inputs: LayerInputs, grad_output: Tensor) -> LayerGradients:
    """Differentiate the plain form: an opaque reverse pass would silently drop second-order terms."""
    # The features themselves depend on the vectors. Through aliases, autograd gives the partial derivatives.
    token = _alias(graph.chain.token)
    aliases = LayerInputs._make(None if tensor is None else _alias(tensor) for tensor in inputs)
    graph.chain.token = token
    output = layer.plain(graph, aliases)

    present = [alias for alias in aliases if alias is not None]
    _, *found = torch.autograd.grad(
        outputs=[output, graph.chain.token],
        inputs=[token, *present],
        grad_outputs=[grad_output, torch.ones_like(token)],
        create_graph=True,
        allow_unused=True,
    )
    return LayerGradients._make(None if alias is None else found.pop(0) for alias in aliases)


def _alias(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor).requires_grad_()
