"""The screened nuclear repulsion of Ziegler, Biersack and Littmark, faded out at the sum of the covalent radii."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpcalc.graph.graph import Graph
from gpcalc.nn.equivariant.radial import PolynomialEnvelope

_COULOMB = 14.3996  # eV Å
_BOHR = 0.529  # Å
_DECAYS = (3.2, 0.9423, 0.4028, 0.2016)  # of the screening function's exponentials, per screening length


@dataclass(frozen=True)
class Repulsion:
    """A pair's energy is Z₁ Z₂ e² / r, times a screening function and an envelope. Each atom gets half."""

    amplitudes: tuple[float, ...]  # of the screening function's exponentials
    screening_factor: float
    screening_exponent: float
    power: int  # of the envelope
    radii: tuple[float, ...]  # by atomic number, Å

    def __call__(self, graph: Graph) -> Tensor:
        """[owned], eV, in float64. Few edges are short enough, so plain torch serves."""
        radii = torch.tensor(self.radii, dtype=torch.float64).to(graph.vectors.device)
        lengths = torch.linalg.vector_norm(graph.vectors.detach(), dim=1)

        # One limit for all elements rules out most edges cheaply. Each pair's own limit then settles the rest.
        reach = 2 * max((self.radii[number] for number in graph.composition), default=0)
        (edges,) = (lengths < reach).nonzero(as_tuple=True)
        receivers = torch.searchsorted(graph.edge_starts, edges, right=True) - 1
        numbers = torch.stack([graph.numbers[receivers], graph.numbers[graph.senders32[edges]]])  # [2, edges]
        limits = radii[numbers].sum(dim=0)
        close = lengths[edges] < limits

        distances = graph.vectors.index_select(0, edges[close]).double().norm(dim=1)
        charges = numbers[:, close].double()
        fading = PolynomialEnvelope(1.0, self.power)(distances / limits[close])
        halves = _COULOMB / 2 * charges.prod(dim=0) / distances * self._screening(distances, charges) * fading
        return halves.new_zeros(graph.owned).index_add(0, receivers[close], halves)

    def _screening(self, distances: Tensor, charges: Tensor) -> Tensor:
        """A sum of exponentials in the distance over the screening length, which shrinks as the charges grow."""
        reduced = distances * (charges**self.screening_exponent).sum(dim=0) / (self.screening_factor * _BOHR)
        screening = torch.zeros_like(reduced)
        for amplitude, decay in zip(self.amplitudes, _DECAYS, strict=True):
            screening = screening + amplitude * torch.exp(-decay * reduced)
        return screening
