"""The layers that treat each atom by itself: the norm, and the two kinds of feed-forward layer."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from gpcalc.kernels.ops.escn.spec import NORM_EPSILON, EscnSpec
from gpcalc.nn.escn.grid import Grid


def split_degrees(features: Tensor, max_degree: int) -> tuple[Tensor, ...]:
    """One view of shape [atoms, component, channel] for each degree."""
    return features.split([2 * degree + 1 for degree in range(max_degree + 1)], dim=1)


def add_scalars(features: Tensor, scalars: Tensor) -> Tensor:
    """Add `scalars`, [atoms, channels] or [channels], to the first component."""
    return torch.cat([features[:, :1] + scalars.unsqueeze(-2), features[:, 1:]], dim=1)


class Norm(nn.Module):
    """Centres the scalars, divides each group of degrees by its root mean square, and applies a gain and a bias."""

    def __init__(self, spec: EscnSpec, gain: Tensor, bias: Tensor) -> None:
        super().__init__()
        self._spec = spec
        self.gain = nn.Parameter(gain)  # [degree, channel]
        self.bias = nn.Parameter(bias)  # of the scalars

    def forward(self, features: Tensor) -> Tensor:
        scalars, *others = split_degrees(features, self._spec.max_degree)
        parts = [scalars - scalars.mean(dim=2, keepdim=True), *others]
        results = []
        for group in self._spec.norm_groups:
            mean_square = torch.stack([parts[degree].square().mean(dim=(1, 2)) for degree in group]).mean(dim=0)
            factor = (mean_square + NORM_EPSILON).rsqrt()[:, None, None]
            results += [parts[degree] * factor * self.gain[degree] for degree in group]
        return add_scalars(torch.cat(results, dim=1), self.bias)


class LinearByDegree(nn.Module):
    """Mixes the channels of each degree by its own matrix."""

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight)  # [degree, outputs, inputs]
        self.bias = nn.Parameter(bias)  # of the scalars

    def forward(self, features: Tensor) -> Tensor:
        parts = split_degrees(features, len(self.weight) - 1)
        outputs = [part @ matrix.T for part, matrix in zip(parts, self.weight, strict=True)]
        return add_scalars(torch.cat(outputs, dim=1), self.bias)


class SpectralFeedForward(nn.Module):
    """Two linear maps, with gates between them that come from the input's scalars."""

    def __init__(self, gates: nn.Linear, widen: LinearByDegree, narrow: LinearByDegree) -> None:
        super().__init__()
        self.gates = gates
        self.widen = widen
        self.narrow = narrow

    def forward(self, features: Tensor) -> Tensor:
        max_degree = len(self.widen.weight) - 1
        gates = torch.sigmoid(silu(self.gates(features[:, :1]))).chunk(max_degree, dim=2)
        scalars, *others = split_degrees(self.widen(features), max_degree)
        gated = [part * gate for part, gate in zip(others, gates, strict=True)]
        return self.narrow(torch.cat([silu(scalars), *gated], dim=1))


class GridFeedForward(nn.Module):
    """A perceptron at each point of a grid on the sphere."""

    def __init__(self, grid: Grid, perceptron: nn.Sequential) -> None:
        super().__init__()
        self.grid = grid
        self.perceptron = perceptron

    def forward(self, features: Tensor) -> Tensor:
        return self.grid.from_grid @ self.perceptron(self.grid.to_grid @ features)
