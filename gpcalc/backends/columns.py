"""Points sorted into columns of cells, in torch, so that those near a place lie in a few runs. Vacuum is free."""

import math

import torch
from torch import Tensor

_SPAN = 1 << 20  # cells along an axis; any beyond share the last, which costs only time
_LAYERS = 32  # cells that the reach spans along a column
_MARGIN = 2 * _LAYERS


class Columns:
    def __init__(self, points: Tensor, reach: float, divisions: int) -> None:
        """Columns are `reach / divisions` wide. There must be some points."""
        reach *= 1 + 1e-9
        side, height = reach / divisions, reach / _LAYERS
        keys = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        for values, size in zip(points.T, (side, side, height), strict=True):
            keys.mul_(_SPAN).add_(((values - values.min()) / size).clamp_(max=_SPAN - 2 * _MARGIN).long() + _MARGIN)
        self.keys, self.order = keys.sort(stable=True)
        stencil = []
        for x in range(-divisions, divisions + 1):
            for y in range(-divisions, divisions + 1):
                gap = side * math.hypot(max(abs(x) - 1, 0), max(abs(y) - 1, 0))
                if gap < reach:
                    layers, centre = math.ceil(math.sqrt(reach**2 - gap**2) / height), (x * _SPAN + y) * _SPAN
                    stencil.append((centre - layers, centre + layers + 1))
        self._stencil = torch.tensor(stencil).to(points.device)

    def places(self, points: Tensor) -> Tensor:
        """Where the points with these indices lie in the sorted order."""
        places = torch.empty_like(self.order)
        places[self.order] = torch.arange(len(places), device=places.device)
        return places[points]

    def column(self, places: Tensor) -> Tensor:
        return self.keys[places] // _SPAN

    def runs(self, lowest: Tensor, highest: Tensor) -> Tensor:
        """[n, runs, first and last + 1], int32: they hold all within reach of each stretch of one column."""
        ends = torch.stack([self.keys[lowest], self.keys[highest]], dim=1)
        return torch.searchsorted(self.keys, ends[:, None] + self._stencil, out_int32=True)


def expand_runs(runs: Tensor) -> tuple[Tensor, Tensor]:
    """[n, runs, 2] → for every place in every run: which of the n it belongs to, and the place."""
    starts, lengths = runs[..., 0].flatten().long(), (runs[..., 1] - runs[..., 0]).flatten().long()
    which = torch.repeat_interleave(lengths)
    places = torch.arange(len(which), device=runs.device) + (starts + lengths - lengths.cumsum(0))[which]
    return which // runs.shape[1], places
