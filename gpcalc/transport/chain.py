"""Differentiable collectives that run in the same order on every rank, in reverse too.

Autograd skips a node whose output is unused, as on an empty rank, and that rank's peers would wait for
ever. So each collective takes a token from the one before, and the last token is added to the result.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

LinearMap = Callable[[Tensor], Tensor]


class Chain:
    def __init__(self, device: torch.device | None = None) -> None:
        self._root = torch.zeros((), device=device, requires_grad=True)
        self.token = self._root

    def apply(self, operation: LinearMap, adjoint: LinearMap, values: Tensor) -> Tensor:
        """A linear collective, differentiable to any order."""
        if not (torch.is_grad_enabled() and values.is_floating_point()):
            return operation(values.detach())
        result, self.token = _Collective.apply(values, self.token, self, operation, adjoint)
        return result

    def tie(self, values: Tensor) -> Tensor:
        """`values`, made to depend on every collective so far."""
        return values + self.token.to(values.dtype)

    def gradient(
        self, share: Tensor, inputs: Sequence[Tensor], create_graph: bool = False, retain_graph: bool | None = None
    ) -> list[Tensor]:
        """The gradient of the sum over ranks of the scalar `share`. Every rank must call it."""
        options: dict[str, Any] = {"create_graph": create_graph, "retain_graph": retain_graph}
        return list(torch.autograd.grad(self.tie(share), [*inputs, self._root], materialize_grads=True, **options)[:-1])

    def weakly(self) -> Callable[[], "Chain"]:
        """For autograd's nodes. The token refers to them, and Python cannot collect a cycle that runs through C++."""
        reference, device = weakref.ref(self), self._root.device
        return lambda: reference() or Chain(device)


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: Tensor, token: Tensor, chain: Chain, operation: LinearMap, adjoint: LinearMap
    ) -> tuple[Tensor, Tensor]:
        ctx.parts = chain.weakly(), operation, adjoint
        return operation(values.detach()), token.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, token: Tensor) -> tuple[Tensor | None, ...]:
        chain, operation, adjoint = ctx.parts
        return chain().apply(adjoint, operation, gradient), token, None, None, None
