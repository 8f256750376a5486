"""Differentiable collectives that run in the same order on every rank, in reverse too.

Every collective here is a linear map, so its reverse pass is another collective: its transpose. Left alone, autograd
would skip that on a rank that never used the result, such as a rank with no atoms, and the others would wait for ever.

So each collective also takes a token, which is a scalar zero, from the one before, and gives a new token to the next.
The last token is added to the energy:

    root ──► collective 1 ──► collective 2 ──► ... ──► token ──► energy + token

The energy keeps its value, but now depends on every collective. To reach the root, autograd must run them all, from the
last to the first.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


class Chain:
    """The collectives of one forward pass, tied together by tokens."""

    def __init__(self, device: torch.device | None = None) -> None:
        self._root = torch.zeros((), device=device, requires_grad=True)
        self.token = self._root  # from the latest collective

    def apply(self, operation: LinearMap, transpose: LinearMap, values: Tensor) -> Tensor:
        """Return `operation(values)`, differentiable to any order.

        `operation` is a linear collective, and `transpose` takes the gradient of its result to that of `values`.
        """
        if not torch.is_grad_enabled() or not values.is_floating_point():
            return operation(values.detach())
        result, self.token = _Collective.apply(values, self.token, self, operation, transpose)
        return result

    def tie(self, values: Tensor) -> Tensor:
        """Return the same values, made to depend on every collective so far."""
        return values + self.token.to(values.dtype)

    def gradient(
        self, share: Tensor, inputs: Sequence[Tensor], create_graph: bool = False, retain_graph: bool | None = None
    ) -> list[Tensor]:
        """Differentiate the sum of all ranks' scalar `share` with respect to this rank's `inputs`.

        Every rank must call it. Unused inputs get zeros. The last two arguments are those of `torch.autograd.grad`.
        """
        # Autograd runs only what lies on a path to a requested input, so the root is requested too.
        gradients = torch.autograd.grad(
            self.tie(share),
            [*inputs, self._root],
            create_graph=create_graph,
            retain_graph=retain_graph,
            materialize_grads=True,
        )
        return list(gradients[:-1])

    def weakly(self) -> Callable[[], "Chain"]:
        """Return a function that gives this chain, without keeping it alive. Autograd's nodes must hold it so.

        The chain's token refers to those nodes, and Python cannot collect a cycle that runs through C++. If the chain
        is gone by the time of the call, the function gives a new one.
        """
        reference = weakref.ref(self)
        device = self._root.device

        def chain_or_new_one() -> Chain:
            return reference() or Chain(device)

        return chain_or_new_one


class _Collective(torch.autograd.Function):
    """One link of the chain: it maps (values, token) to (operation(values), the next token)."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, token: Tensor, chain: Chain, operation: LinearMap, transpose: LinearMap
    ) -> tuple[Tensor, Tensor]:
        ctx.get_chain = chain.weakly()
        ctx.operation = operation
        ctx.transpose = transpose
        return operation(values.detach()), token.clone()

    @staticmethod
    def backward(ctx: Any, grad_result: Tensor, grad_token: Tensor) -> tuple[Tensor | None, ...]:
        # The transpose joins the chain too, with the roles swapped, so that higher derivatives also stay in step.
        grad_values = ctx.get_chain().apply(ctx.transpose, ctx.operation, grad_result)
        return grad_values, grad_token, None, None, None
