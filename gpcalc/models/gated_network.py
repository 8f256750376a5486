"""The NequIP-like network of SevenNet and Nequix: gated interaction blocks, a readout, scale and shift."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.models.footprint import Footprint, footprint_of
from gpcalc.nn.equivariant.interaction import Interaction, Readout
from gpcalc.nn.equivariant.perceptron import Perceptron


class GatedNetwork(nn.Module):
    def __init__(
        self,
        cutoff: float,
        elements: Sequence[int],
        blocks: Sequence[Interaction],
        readout: Readout,
        scale: Tensor,  # [atomic number]
        shift: Tensor,  # [atomic number], eV
        perceptron: Perceptron | None = None,  # after the readout
    ) -> None:
        super().__init__()
        self.cutoff, self.elements = cutoff, tuple(elements)
        self.blocks, self.readout, self.perceptron = nn.ModuleList(blocks), readout, perceptron
        # Plain attributes, so that they stay float64 whatever the network's dtype.
        self.scale, self.shift = scale.double(), shift.double()

    def forward(self, graph: Graph) -> Tensor:
        features = None
        for block in self.blocks:
            features = block(graph, features)
        output, numbers = self.readout(graph, features), graph.numbers[: graph.owned]
        output = output if self.perceptron is None else self.perceptron(output)
        return output[:, 0] * self.scale[numbers] + self.shift[numbers]

    def footprint(self, fused: bool) -> Footprint:
        return footprint_of(self, fused)
