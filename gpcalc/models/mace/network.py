"""The MACE network: interactions with a product basis, a readout after each, pair repulsion, scale and shift."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.kernels.tables.limits import TableLimits
from gpcalc.models.footprint import Footprint, footprint_of
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.nn.equivariant.repulsion import Repulsion

_TABLE_BUDGET = 220e6  # bytes, for all blocks' radial tables
_STRICTNESS = 4.0  # in float64; the product basis cubes the messages, and so magnifies their errors


class Mace(nn.Module):
    def __init__(
        self,
        cutoff: float,
        elements: Sequence[int],
        blocks: Sequence[Interaction],
        readouts: dict[int, Perceptron],  # of a block's scalars, by its index
        densities: Interaction | None,  # one column for each block, whose messages are divided by one plus it
        repulsion: Repulsion | None,
        scale: float,
        shift: Tensor,  # [atomic number], eV
    ) -> None:
        super().__init__()
        self.cutoff, self.elements = cutoff, tuple(elements)
        self.blocks, self.densities, self.repulsion = nn.ModuleList(blocks), densities, repulsion
        self.readouts = nn.ModuleDict({str(index): readout for index, readout in readouts.items()})
        self.scale, self.shift = scale, shift.double()  # a plain attribute stays float64
        self._channels = [block.skip.spec.outputs[0].channels for block in blocks]
        weights = [block.radial.perceptron.matrices[-1].shape[1] for block in blocks]
        for block, count in zip(blocks, weights, strict=True):
            block.table_limits = TableLimits(_TABLE_BUDGET * count / sum(weights), _STRICTNESS)
        if densities is not None:
            densities.table_limits = TableLimits(strictness=_STRICTNESS)

    def forward(self, graph: Graph) -> Tensor:
        # The repulsion picks its edges, which waits for a GPU, so it comes before the layers.
        energies = self.shift.new_zeros(graph.owned) if self.repulsion is None else self.repulsion(graph)
        multipliers = graph.vectors.new_ones(graph.owned, len(self.blocks))
        if self.densities is not None:
            multipliers = 1 / (1 + self.densities(graph))
        features = None
        for index, block in enumerate(self.blocks):
            features = block(graph, features, multipliers[:, index])
            if str(index) in self.readouts:
                scalars = features[:, : self._channels[index]]
                energies = energies + self.readouts[str(index)](scalars)[:, 0]
        return self.scale * energies + self.shift[graph.numbers[: graph.owned]]

    def footprint(self, fused: bool) -> Footprint:
        return footprint_of(self, fused)
