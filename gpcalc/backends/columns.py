"""Points sorted into columns of cells, in torch, so that those near a place lie in a few runs.

Space is cut into columns along z, and each column into thin cells. A cell's key counts z fastest, then y, then x, and
the points are sorted by key. The points of one column that are within reach of a place are then one *run*: a range of
the sorted order. Only the points have keys, so vacuum costs nothing.
"""

import math

import torch
from torch import Tensor

_SPAN = 1 << 20  # cells along an axis; any beyond share the first or the last, which costs only time
_LAYERS = 32  # cells that the reach spans along a column
_MARGIN = 2 * _LAYERS  # empty cells at both ends of an axis, so that a neighbour's key never spills into the next axis
_SAMPLE = 100  # points, at most, whose median is taken


class Columns:
    """`order` sorts the points. A *place* is an index into the sorted points."""

    def __init__(self, points: Tensor, reach: float, divisions: int) -> None:
        """Columns are `reach / divisions` wide. There must be some points."""
        reach *= 1 + 1e-9  # so that rounding loses no point at exactly that distance
        side = reach / divisions
        height = reach / _LAYERS
        sample = points[:: len(points) // _SAMPLE + 1]
        keys = torch.zeros(len(points), dtype=torch.int64, device=points.device)
        for axis, size in enumerate((side, side, height)):
            # The cells are counted from a median, so that one stray point cannot push all others into the last.
            cells = (points[:, axis] - sample[:, axis].median()).div_(size).add_(_SPAN // 2)
            keys.mul_(_SPAN).add_(cells.clamp_(_MARGIN, _SPAN - _MARGIN).long())
        self.keys, self.order = keys.sort(stable=True)

        # For each column within reach: what to add to a key to get the first key within reach, and the last + 1.
        stencil = []
        for x in range(-divisions, divisions + 1):
            for y in range(-divisions, divisions + 1):
                gap = side * math.hypot(max(abs(x) - 1, 0), max(abs(y) - 1, 0))
                if gap < reach:
                    layers = math.ceil(math.sqrt(reach**2 - gap**2) / height)
                    centre = (x * _SPAN + y) * _SPAN
                    stencil.append((centre - layers, centre + layers + 1))
        self._stencil = torch.tensor(stencil).to(points.device)

    def places(self, points: Tensor) -> Tensor:
        """Where the points with these indices lie in the sorted order."""
        places = torch.empty_like(self.order)
        places[self.order] = torch.arange(len(places), device=places.device)
        return places[points]

    def column(self, places: Tensor) -> Tensor:
        """A number that is the same for places in the same column."""
        return self.keys[places] // _SPAN

    def runs(self, lowest: Tensor, highest: Tensor) -> Tensor:
        """The runs that hold every point within reach of a stretch of one column, from `lowest` to `highest`.

        For n such stretches the result is [n, runs, 2] in int32: each run's first place, and its last + 1.
        """
        ends = torch.stack([self.keys[lowest], self.keys[highest]], dim=1)
        return torch.searchsorted(self.keys, ends[:, None] + self._stencil, out_int32=True)


def expand_runs(runs: Tensor) -> tuple[Tensor, Tensor]:
    """List every place in [n, runs, 2]. Returns, for each, which of the n it belongs to, and the place itself."""
    starts = runs[..., 0].flatten().long()
    lengths = (runs[..., 1] - runs[..., 0]).flatten().long()
    run_of_entry = torch.repeat_interleave(lengths)
    first_entries = lengths.cumsum(0) - lengths
    places = torch.arange(len(run_of_entry), device=runs.device) + (starts - first_entries)[run_of_entry]
    return run_of_entry // runs.shape[1], places
