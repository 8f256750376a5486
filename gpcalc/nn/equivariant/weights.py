"""A layer's weights, and the way from their gradients back to the tensors of which a reader has made them.

Readers fold constants, and whole matrices, into gpcalc's layers. Training changes the makers' own tensors, so it reads
them again on each step, inside `recording_folds`.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from torch import Tensor, nn


class Folds:
    """The weights that depend on a tensor which needs a gradient, in the order in which they were made."""

    def __init__(self) -> None:
        self.weights: list[nn.Parameter] = []
        self.origins: list[Tensor] = []  # the same values, with their history

    def pull_back(self) -> None:
        """Pass the weights' gradients on. A weight may be made of earlier ones, so the latest goes first."""
        for weight, origin in zip(reversed(self.weights), reversed(self.origins), strict=True):
            if weight.grad is not None:
                origin.backward(weight.grad.to(origin), retain_graph=True)


_folds: ContextVar[Folds | None] = ContextVar("folds", default=None)


@contextlib.contextmanager
def recording_folds() -> Iterator[Folds]:
    """Note each weight that is made inside the block. Those that are constants then need no gradient."""
    folds = Folds()
    token = _folds.set(folds)
    try:
        yield folds
    finally:
        _folds.reset(token)


def as_weight(values: Tensor) -> nn.Parameter:
    """Every layer makes its parameters with this."""
    folds = _folds.get()
    weight = nn.Parameter(values, requires_grad=folds is None or values.requires_grad)
    if folds is not None and values.requires_grad:
        folds.weights.append(weight)
        folds.origins.append(values)
    return weight


def as_embedding(table: Tensor) -> nn.Embedding:
    """The embedding that looks up the rows of `table`."""
    embedding = nn.Embedding.from_pretrained(table)
    embedding.weight = as_weight(table)
    return embedding
