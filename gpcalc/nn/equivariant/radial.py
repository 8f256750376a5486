"""Functions of distance: bases, cutoff envelopes and the networks that turn them into weights."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.nn.equivariant.weights import as_weight

_CELLS = 128  # of an integral over all distances
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(5)  # in each


@dataclass(frozen=True)
class PolynomialEnvelope:
    """Falls from one to zero at the cutoff, where two derivatives vanish too (Gasteiger et al., arXiv 2003.03123)."""

    cutoff: float
    power: int
    kinks = ()  # distances at which the second derivative jumps

    def __call__(self, distances: Tensor) -> Tensor:
        x = distances / self.cutoff
        p = self.power
        return 1 - x**p * ((p + 1) * (p + 2) / 2 - p * (p + 2) * x + p * (p + 1) / 2 * x**2)


@dataclass(frozen=True)
class XplorEnvelope:
    """It is one up to `onset`, and from there falls to zero at the cutoff by a cubic step in r²."""

    cutoff: float
    onset: float

    @property
    def kinks(self) -> tuple[float, ...]:
        """The distances at which the second derivative jumps."""
        return (self.onset,) if self.onset > 0 else ()

    def __call__(self, distances: Tensor) -> Tensor:
        left = ((self.cutoff**2 - distances**2) / (self.cutoff**2 - self.onset**2)).clamp(max=1)
        return left**2 * (3 - 2 * left)


Envelope = PolynomialEnvelope | XplorEnvelope


@dataclass(frozen=True)
class AgnesiTransform:
    """Maps a distance into (0, 1), on the scale of the pair's mean covalent radius (doi:10.1063/5.0158783)."""

    a: float
    q: float
    p: float
    radii: tuple[float, ...]  # by atomic number, Å

    def scales(self, first: Tensor, second: Tensor) -> Tensor:
        """The mean covalent radius of pairs of atomic numbers, in Å."""
        radii = torch.tensor(self.radii, dtype=torch.float64).to(first.device)
        return (radii[first] + radii[second]) / 2

    def __call__(self, ratios: Tensor) -> Tensor:
        return 1 / (1 + self.a * ratios**self.p / (1 + ratios ** (self.p - self.q)))


class RadialNetwork(nn.Module):
    """From [edges] distances to [edges, weights]: a Bessel basis times an envelope, passed through a perceptron."""

    def __init__(
        self,
        frequencies: Tensor,
        envelope: Envelope,
        perceptron: Perceptron,
        transform: AgnesiTransform | None = None,  # of the basis's argument; with it, weights depend on the elements
        powers: int = 1,  # the last matrix acts on the hidden values times each of this many powers of the distance
    ) -> None:
        super().__init__()
        self.frequencies = as_weight(frequencies)
        self.envelope = envelope
        self.perceptron = perceptron
        self.transform = transform
        self.powers = powers

    def hidden(self, distances: Tensor, scales: Tensor | float) -> Tensor:
        """The values that the perceptron's last matrix acts on. `scales` are those of the transform."""
        r = distances[:, None]
        x = r if self.transform is None else self.transform(distances / scales)[:, None]
        basis = torch.sin(self.frequencies * x) / x * self.envelope(r)
        hidden = self.perceptron.hidden(basis)
        if self.powers == 1:
            return hidden
        return torch.cat([hidden * r**power for power in range(self.powers)], dim=1)

    def forward(self, distances: Tensor, receiver_numbers: Tensor, sender_numbers: Tensor) -> Tensor:
        scales: Tensor | float = 1.0
        if self.transform is not None:
            scales = self.transform.scales(receiver_numbers, sender_numbers).to(distances)
        return self.hidden(distances, scales) @ self.perceptron.matrices[-1]


class IntegratedRadialNetwork(RadialNetwork):
    """Its slopes are another network's weights, and it is zero at the cutoff."""

    def __init__(self, radial: RadialNetwork) -> None:
        super().__init__(radial.frequencies, radial.envelope, radial.perceptron, radial.transform, radial.powers)
        self.requires_grad_(False)

    def hidden(self, distances: Tensor, scales: Tensor | float) -> Tensor:
        if not isinstance(scales, Tensor):
            return self._integral(distances, scales)
        result = distances.new_zeros(len(distances), len(self.perceptron.matrices[-1]))
        for scale in scales.unique():
            result[scales == scale] = self._integral(distances[scales == scale], float(scale))
        return result

    def _integral(self, distances: Tensor, scale: float) -> Tensor:
        """Minus the integral from each distance to the cutoff: over the rest of its cell, and over those beyond."""
        even = np.linspace(0, self.envelope.cutoff, _CELLS + 1)
        knots = distances.new_tensor(np.union1d(even, self.envelope.kinks))
        of_cells = self._between(knots[:-1], knots[1:], scale)
        beyond = of_cells.flip(0).cumsum(0).flip(0) - of_cells
        cells = torch.searchsorted(knots[1:-1], distances.detach(), right=True)
        return -(self._between(distances, knots[cells + 1], scale) + beyond[cells])

    def _between(self, starts: Tensor, ends: Tensor, scale: float) -> Tensor:
        half_lengths = (ends - starts)[:, None] / 2
        points = starts[:, None] + half_lengths * starts.new_tensor(_NODES + 1)
        values = super().hidden(points.flatten(), scale).unflatten(0, points.shape)  # [intervals, nodes, hidden]
        return half_lengths * (starts.new_tensor(_NODE_WEIGHTS) @ values)
