"""The whole eSCN network. Each block adds to an atom's features a sum over its edges, and then a function of itself."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.kernels.ops.escn.spec import EscnSpec
from gpcalc.nn.escn.atomwise import GridFeedForward, Norm, SpectralFeedForward, add_scalars
from gpcalc.nn.escn.edges import EdgeEncoder, Edges
from gpcalc.nn.escn.messages import EdgeEmbedding, Messages


class Conditions(NamedTuple):
    """What the network is told of the whole structure."""

    embedding: Tensor  # [channels], of its charge, its spin and the data set
    is_balanced: Tensor  # [channels] in float64: one for a scalar channel whose sum over all atoms is fixed, else zero
    totals: Tensor  # [channels] in float64: those sums


class Block(nn.Module):
    def __init__(
        self,
        first_norm: Norm,
        messages: Messages,
        second_norm: Norm,
        feed_forward: SpectralFeedForward | GridFeedForward,
    ) -> None:
        super().__init__()
        self.first_norm = first_norm
        self.messages = messages
        self.second_norm = second_norm
        self.feed_forward = feed_forward

    def forward(self, graph: Graph, edges: Edges, features: Tensor, embedding: Tensor) -> Tensor:
        local = graph.exchange(add_scalars(self.first_norm(features), embedding))
        features = features + self.messages(graph, edges, local)
        return features + self.feed_forward(self.second_norm(features))


class Readout(nn.Module):
    """An atom's energy is perceptron(scalars) · scale + its element's shift + its share of the structure's offset."""

    def __init__(self, norm: Norm, perceptron: nn.Sequential, scale: float, offset: float, shift: Tensor) -> None:
        super().__init__()
        self.norm = norm
        self.perceptron = perceptron
        self.scale = scale  # eV
        self.offset = offset  # eV
        self.shift = shift  # [atomic number], eV; a plain attribute stays float64

    def forward(self, graph: Graph, features: Tensor) -> Tensor:
        outputs = self.perceptron(self.norm(features)[:, 0])[:, 0]
        return outputs.double() * self.scale + self.constants(graph.numbers[: graph.owned], graph.total_atoms)

    def constants(self, numbers: Tensor, total_atoms: int) -> Tensor:
        """The part of each atom's energy that does not depend on its features."""
        return self.shift[numbers] + self.offset / max(total_atoms, 1)


class EscnStack(nn.Module):
    """Its owner sets `conditions` before it is used, and whenever the structure's change."""

    conditions: Conditions

    def __init__(
        self,
        elements: Tensor,  # [atomic number, channels]
        encoder: EdgeEncoder,
        embedding: EdgeEmbedding,
        blocks: Sequence[Block],
        readout: Readout,
        balances: bool,  # whether any channel is balanced
    ) -> None:
        super().__init__()
        self.spec: EscnSpec = encoder.spec
        self.elements = nn.Parameter(elements)
        self.encoder = encoder
        self.embedding = embedding
        self._blocks = nn.ModuleList(blocks)
        self.readout = readout
        self.balances = balances

    @property
    def hops(self) -> int | None:
        """Along how many edges in a row an atom's energy depends on other atoms. Balancing reaches them all."""
        return None if self.balances else 1 + len(self._blocks)

    @property
    def blocks(self) -> Iterator[Block]:
        return iter(self._blocks)  # type: ignore[arg-type]

    def forward(self, graph: Graph) -> Tensor:
        """Return the owned atoms' energies in eV, in float64."""
        edges = self.encoder(graph)
        scalars = self.elements[graph.numbers[: graph.owned]] + self.conditions.embedding
        features = add_scalars(self.embedding(graph, edges), scalars)
        for block in self.blocks:
            features = block(graph, edges, features, self.conditions.embedding)
            if self.balances:
                features = self._balanced(graph, features)
        return self.readout(graph, features)

    def _balanced(self, graph: Graph, features: Tensor) -> Tensor:
        """Shift the balanced channels of every atom alike, so that they reach their totals over all ranks."""
        sums = graph.sum(features[:, 0].sum(dim=0, dtype=torch.float64))
        shift = self.conditions.is_balanced * (self.conditions.totals - sums) / max(graph.total_atoms, 1)
        return add_scalars(features, shift.to(features.dtype))
