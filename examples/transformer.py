"""A graph-transformer potential, written against gpcalc's model contract. It knows nothing of ranks.

The contract asks for a torch module with a `cutoff` and its `elements`, whose `forward` maps a graph to the energies of
the atoms that the graph owns. gpcalc derives the forces and the stress from those.

The model sees only the lengths of edges, so turning a structure does not change its energy.
"""

import torch
from torch import Tensor, nn

from gpcalc.nn import FeedForward, NeighbourAttention
from gpcalc.parallel import Graph


class Block(nn.Module):
    """Attention over each atom's neighbours, and then a feed-forward layer. Each adds its output to the features."""

    def __init__(self, width: int, heads: int, basis_size: int, dropout: float, seed: int) -> None:
        super().__init__()
        self.bias = nn.Linear(basis_size, heads, bias=False)  # lets each head prefer some distances
        self.attention = NeighbourAttention(width, heads, dropout=dropout, seed=seed)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, hidden=2 * width)
        self.feed_forward_norm = nn.LayerNorm(width)

    def forward(
        self,
        features: Tensor,  # [owned, width]
        graph: Graph,
        basis: Tensor,  # [edges, basis size]
        envelope: Tensor,  # [edges]
    ) -> Tensor:
        # The attention exchanges keys and values, and is the only place where ranks meet.
        normalised = self.attention_norm(features)
        features = features + self.attention(normalised, graph, bias=self.bias(basis), envelope=envelope)
        normalised = self.feed_forward_norm(features)
        return features + self.feed_forward(normalised)


class Transformer(nn.Module):
    """The whole potential.

    Args:
        elements: The atomic numbers that it knows. The default is copper.
        cutoff: How far an atom sees its neighbours, in Å.
        width: The number of features of each atom.
        heads: The number of attention heads. It must divide the width.
        blocks: The number of blocks.
        basis_size: The number of Gaussians that describe an edge's length.
        dropout: The chance that attention drops an edge, in training.
    """

    def __init__(
        self,
        elements: tuple[int, ...] = (29,),
        cutoff: float = 4.6,
        width: int = 32,
        heads: int = 4,
        blocks: int = 2,
        basis_size: int = 12,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.elements = elements
        self.cutoff = cutoff
        self.register_buffer("centres", torch.linspace(0.25 * cutoff, cutoff, basis_size))  # of the Gaussians, Å
        self.embedding = nn.Embedding(max(elements) + 1, width)
        self.density = nn.Linear(basis_size, width, bias=False)
        self.blocks = nn.ModuleList()
        for index in range(blocks):
            # With a seed of its own, each block drops other edges.
            self.blocks.append(Block(width, heads, basis_size, dropout=dropout, seed=index))
        self.readout = nn.Linear(width, 1)

    def forward(self, graph: Graph) -> Tensor:
        """Return the energy of each owned atom, in eV."""
        distances = graph.vectors.norm(dim=1)  # [edges], Å

        # The envelope and its slope fall to zero at the cutoff, so nothing jumps when a neighbour crosses it.
        envelope = (1 - (distances / self.cutoff) ** 4) ** 3  # [edges]

        # Each Gaussian is as wide as the spacing between them.
        spacing = self.centres[1] - self.centres[0]
        offsets = (distances[:, None] - self.centres) / spacing
        basis = torch.exp(-(offsets**2))  # [edges, basis size]

        # Summed over an atom's edges, the Gaussians count its neighbours in shells of distance.
        shells = basis.new_zeros(graph.owned, len(self.centres))  # [owned, basis size]
        shells = shells.index_add(0, graph.receivers, basis * envelope[:, None])

        # The owned atoms come first in a graph. The rest are ghosts: neighbours that other ranks own.
        owned_numbers = graph.numbers[: graph.owned]
        features = self.embedding(owned_numbers) + self.density(shells)  # [owned, width]
        for block in self.blocks:
            features = block(features, graph, basis, envelope)
        return self.readout(features)[:, 0]
