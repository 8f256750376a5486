"""From the components of features to their values at points on the sphere, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpcalc.kernels.ops.escn.spec import Component, EscnSpec
from gpcalc.nn.escn.edges import wigner_matrices


class Grid(nn.Module):
    """Latitudes and longitudes at even steps, with y as the axis.

    Attributes:
        to_grid: [point, component], the spherical harmonics.
        from_grid: [component, point], the same times each point's share of the sphere.
    """

    to_grid: Tensor
    from_grid: Tensor

    def __init__(self, spec: EscnSpec, components: Sequence[Component], dtype: torch.dtype) -> None:
        super().__init__()
        max_order = max(component.order for component in components)
        latitudes, longitudes = spec.grid_shape(max_order)
        polar = (torch.arange(latitudes, dtype=torch.float64) + 0.5) * math.pi / latitudes
        around = torch.arange(longitudes, dtype=torch.float64) * 2 * math.pi / longitudes
        beta, alpha = torch.cartesian_prod(polar, around).unbind(1)
        points = torch.stack([beta.sin() * alpha.sin(), beta.cos(), beta.sin() * alpha.cos()], dim=1)

        # The row of order 0 of a Wigner matrix holds the harmonics of the direction, with norm one.
        wigner = wigner_matrices(points, spec.max_degree)
        columns = []
        for component in components:
            size = 2 * component.degree + 1
            for_missing_orders = max(size / (2 * max_order + 1), 1)
            harmonic = wigner[:, Component(component.degree, 0).number, component.number]
            columns.append(harmonic * math.sqrt(size * for_missing_orders / (4 * math.pi)))
        harmonics = torch.stack(columns, dim=1)

        # Fejér's first rule, which for these latitudes integrates products of two harmonics exactly.
        odd = torch.arange(1, latitudes, 2, dtype=torch.float64)
        series = (torch.sin(beta[:, None] * odd) / odd).sum(dim=1)
        shares = 8 * math.pi / (latitudes * longitudes) * beta.sin() * series
        self.register_buffer("to_grid", harmonics.to(dtype))
        self.register_buffer("from_grid", (harmonics.T * shares).to(dtype))
