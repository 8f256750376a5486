"""All that a layer knows about back ends: that something can make a fast twin of it.

A layer defines its result in plain torch. Its *fused form* computes the same result on generated kernels, together
with its first derivatives. A workspace brings the `Fuser` that makes such forms, so layers import no back end.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, Protocol

from torch import Tensor, nn

if TYPE_CHECKING:
    from gpcalc.graph.graph import Graph


class LayerInputs(NamedTuple):
    """What a layer's output depends on, beside its weights and the graph's fixed parts."""

    vectors: Tensor  # [edges, 3], Å
    features: Tensor | None  # one row for each atom; a first layer has none
    multipliers: Tensor | None  # one number for each owned atom


class LayerGradients(NamedTuple):
    """The gradient of the energy with respect to each of the `LayerInputs`, or None where there is none."""

    vectors: Tensor | None
    features: Tensor | None
    multipliers: Tensor | None


class FusedForm(Protocol):
    """The fast twin of a layer. Its tensors are contiguous, and autograd does not record it."""

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        """Return the output, and the tensors that `reverse` will need besides the inputs."""

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        """Return the gradients of the inputs, given that of the output and what `forward` saved."""


class AttentionInputs(NamedTuple):
    """The tensors of one call of attention, or their gradients."""

    queries: Tensor  # [owned, heads, key width]
    keys_and_values: Tensor  # [local, heads, key width + value width]
    biases: Tensor  # [edges, heads], added to the logits
    gains: Tensor  # [edges, heads], which multiply the weights after the softmax


class FusedAttention(Protocol):
    """The fast twin of one call of attention."""

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the output, and the statistics of the softmax that `reverse` will need."""

    def reverse(self, grad_output: Tensor, statistics: Tensor) -> AttentionInputs:
        """Return the gradients of the inputs."""


class Fuser(Protocol):
    """Makes fused forms for one kind of device."""

    def fuse(self, layer: nn.Module) -> FusedForm:
        """The fused form of a layer, for the weights that it has now."""

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        """One call of attention, on tensors that are all float32 or all float64."""
