"""The interaction block of the NequIP and MACE families, and a gated readout.

A block begins with the previous block's gate, so that the gate's input, from which everything else can
be recomputed, is the only array that a step keeps for each block. A product basis keeps its input too.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from gpcalc.backends.cpu.messages import FusedMessages
from gpcalc.backends.cpu.nodes import GatedLinears
from gpcalc.backends.cpu.updates import LinearUpdate, ProductUpdate
from gpcalc.backends.gpu.messages import DeviceMessages
from gpcalc.backends.gpu.nodes import DeviceNodes
from gpcalc.backends.gpu.updates import DeviceLinearUpdate, DeviceProductUpdate
from gpcalc.backends.interaction import FusedFirstInteraction, FusedInteraction, FusedReadout
from gpcalc.backends.radial_tables import TableLimits
from gpcalc.graph.graph import Graph
from gpcalc.graph.workspace import runs_triton
from gpcalc.kernels.ops.convolution import ConvolutionSpec
from gpcalc.nn.equivariant.convolution import convolve
from gpcalc.nn.equivariant.gate import Gate
from gpcalc.nn.equivariant.linear import Linear
from gpcalc.nn.equivariant.product import Product
from gpcalc.nn.equivariant.radial import RadialNetwork
from gpcalc.nn.fusable import Fusable, FusedForm


class _Parts(NamedTuple):
    nodes: type[GatedLinears | DeviceNodes]
    messages: type[FusedMessages | DeviceMessages]
    linear: type[LinearUpdate | DeviceLinearUpdate]
    product: type[ProductUpdate | DeviceProductUpdate]


def _parts(linear: Linear) -> _Parts:
    """For the device that `linear` is on."""
    if runs_triton(linear.matrices[0].device):
        return _Parts(DeviceNodes, DeviceMessages, DeviceLinearUpdate, DeviceProductUpdate)
    return _Parts(GatedLinears, FusedMessages, LinearUpdate, ProductUpdate)


class Interaction(Fusable):
    """block(graph, features, multipliers) = after(Σ_edges radial(r) · before(h)[sender] ⊗ Y(direction)) + skip(h).

    `entry` makes h: a gate of the features, the features themselves, or for the first block, whose features are
    None, an embedding of the local atoms' atomic numbers, which needs no exchange. With a `product`, the first
    term is multiplied by `multipliers`, [owned], and goes through it; otherwise they are None.
    """

    def __init__(
        self,
        entry: Gate | nn.Embedding | None,
        before: Linear,
        convolution: ConvolutionSpec,
        radial: RadialNetwork,
        after: Linear,
        skip: Linear,
        product: Product | None = None,
    ) -> None:
        super().__init__()
        self.entry, self.convolution, self.product = entry, convolution, product
        self.before, self.radial, self.after, self.skip = before, radial, after, skip
        self.table_limits = TableLimits()

    def plain(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> Tensor:
        (features, multipliers), numbers = inputs, graph.numbers[: graph.owned]
        if isinstance(self.entry, nn.Embedding):
            hidden = self.entry(graph.numbers)
            local = self.before(hidden, graph.numbers)
        else:
            hidden = features if self.entry is None else self.entry(features)
            local = graph.exchange(self.before(hidden, numbers))
        weights = self.radial(vectors.norm(dim=1), graph.numbers[graph.receivers], graph.numbers[graph.senders])
        senders = local.index_select(0, graph.senders)
        update = self.after(
            convolve(self.convolution, senders, weights, vectors, graph.receivers, graph.owned), numbers
        )
        if self.product is not None:
            update = self.product(update * multipliers[:, None], numbers)
        return update + self.skip(hidden[: graph.owned], numbers)

    def fuse(self) -> FusedForm:
        first = isinstance(self.entry, nn.Embedding)
        parts = _parts(self.before)
        messages = parts.messages(self.convolution, self.radial, self.table_limits, to_features=not first)
        update = parts.linear(self.after) if self.product is None else parts.product(self.after, self.product)
        if isinstance(self.entry, nn.Embedding):
            return FusedFirstInteraction(self.entry.weight, self.before, self.skip, messages, update)
        return FusedInteraction(
            parts.nodes(self.entry, [self.before, self.skip]), self.before, self.skip, messages, update
        )


class Readout(Fusable):
    """readout(graph, features): the last block's gate, then a linear map."""

    def __init__(self, gate: Gate, linear: Linear) -> None:
        super().__init__()
        self.gate, self.linear = gate, linear

    def plain(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> Tensor:
        return self.linear(self.gate(inputs[0]), graph.numbers[: graph.owned])

    def fuse(self) -> FusedForm:
        return FusedReadout(_parts(self.linear).nodes(self.gate, [self.linear]), self.linear)
