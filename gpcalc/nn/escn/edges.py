"""What all layers derive from an edge, and which edges count."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.kernels.irreps import clebsch_gordan
from gpcalc.kernels.ops.escn.spec import EscnSpec

_DEGENERACY = 0.01  # Å²; neighbours whose squared distance is this close to that of the last one are kept too


class Edges(NamedTuple):
    """One row for each edge."""

    radial_inputs: Tensor  # [edges, gaussians + 2 edge channels]
    rotation: Tensor  # [edges, component in the edge's frame, component]
    rotation_back: Tensor  # its transpose, times the cutoff's envelope


class EdgeEncoder(nn.Module):
    """Makes a graph's `Edges`."""

    centres: Tensor

    def __init__(self, spec: EscnSpec, of_sender: Tensor, of_receiver: Tensor, most_neighbours: int) -> None:
        """The two embeddings are [atomic number, edge channels]. `most_neighbours` is zero if there is no limit."""
        super().__init__()
        self.spec = spec
        self.most_neighbours = most_neighbours
        self.of_sender = nn.Parameter(of_sender)
        self.of_receiver = nn.Parameter(of_receiver)
        centres = torch.linspace(0, spec.cutoff, spec.gaussians, dtype=torch.float64)
        self.register_buffer("centres", centres.to(of_sender.dtype))

    def forward(self, graph: Graph) -> Edges:
        spec = self.spec
        distances = graph.vectors.norm(dim=1)
        x = distances / spec.cutoff
        envelope = (1 - x) ** 3 * (1 + 3 * x + 6 * x**2 + 10 * x**3 + 15 * x**4)
        if self.drops_some(graph.most_neighbours):
            envelope = envelope * self.is_near_enough(graph.vectors.detach(), graph.edge_starts)

        rotation = wigner_matrices(graph.vectors / distances[:, None], spec.max_degree)
        rotation = torch.stack([rotation[:, component.number] for component in spec.edge_components], dim=1)
        radial_inputs = self.radial_inputs(distances, graph.numbers[graph.senders], graph.numbers[graph.receivers])
        return Edges(radial_inputs, rotation, rotation.mT * envelope[:, None, None])

    def radial_inputs(self, distances: Tensor, sender_numbers: Tensor, receiver_numbers: Tensor) -> Tensor:
        gaussians = torch.exp(self.spec.gaussian_exponent * (distances[:, None] - self.centres).square())
        return torch.cat([gaussians, self.of_sender[sender_numbers], self.of_receiver[receiver_numbers]], dim=1)

    def drops_some(self, neighbours: int) -> bool:
        """Whether an atom with so many neighbours may lose its farthest."""
        return 0 < self.most_neighbours < neighbours

    def is_near_enough(self, vectors: Tensor, edge_starts: Tensor) -> Tensor:
        """For each edge, whether it is among its receiver's shortest. `vectors` may go on past the last edge."""
        owned = len(edge_starts) - 1
        edges = torch.arange(len(vectors), device=vectors.device)
        receivers = torch.searchsorted(edge_starts[1:], edges, right=True)  # `owned` past the last edge
        squares = torch.where(receivers < owned, vectors.double().square().sum(dim=1), 0)
        # The fraction is below one, so this sorts by receiver, and each receiver's edges by length.
        order = (receivers + squares / (2 * self.spec.cutoff**2)).argsort()
        # As in fairchem, the limit is set by the first edge too many, or by the last if there is none.
        limiting = torch.minimum(edge_starts[:-1] + self.most_neighbours, edge_starts[1:] - 1)
        limits = squares[order][limiting] + _DEGENERACY
        return squares <= limits[receivers.clamp(max=owned - 1)]


def wigner_matrices(directions: Tensor, max_degree: int) -> Tensor:
    """[edges, component, component]: how features change under a rotation that takes each direction to the y axis.

    Each degree is part of the product of the one before and of degree 1, so its matrix is a projection of theirs.
    """
    first = _rotations(directions)
    block = directions.new_ones(len(directions), 1, 1)
    rows = []
    for degree in range(max_degree + 1):
        if degree > 0:
            coupling = torch.from_numpy(clebsch_gordan(degree - 1, 1, degree)).to(directions)
            rotated = torch.einsum("eac,ebd,cdk->eabk", block, first, coupling)
            block = (2 * degree + 1) * torch.einsum("abm,eabk->emk", coupling, rotated)
        rows.append(nn.functional.pad(block, (degree**2, (max_degree + 1) ** 2 - (degree + 1) ** 2)))
    return torch.cat(rows, dim=1)


def _rotations(directions: Tensor) -> Tensor:
    """[edges, 3, 3]. The middle row is the direction, and the others complete it (Duff et al., JCGT 6, 1, 2017)."""
    x, y, z = directions.unbind(1)
    sign = 2 * (y > 0).to(y.dtype) - 1
    k = 1 / (1 + sign * y)
    first = torch.stack([1 - k * x * x, -sign * x, -k * x * z], dim=1)
    last = torch.stack([-sign * k * x * z, -z, sign * (1 - k * z * z)], dim=1)
    return torch.stack([first, directions, last], dim=1)
