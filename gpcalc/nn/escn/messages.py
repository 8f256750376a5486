"""The sums over an atom's edges.

In an edge's own frame, the only symmetry left is the rotation about the edge. A linear map keeps that if it mixes only
components of the same order, and treats orders m and -m as one complex number: an SO(2) convolution.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from gpcalc.graph.graph import Graph
from gpcalc.kernels.ops.escn.spec import EMBEDDING_DIVISOR, EscnSpec
from gpcalc.nn.escn.edges import Edges
from gpcalc.nn.escn.grid import Grid


def _sum_over_edges(graph: Graph, messages: Tensor) -> Tensor:
    return messages.new_zeros(graph.owned, *messages.shape[1:]).index_add(0, graph.receivers, messages)


class EdgeEmbedding(nn.Module):
    """Gives an atom its first features of higher degree, from the directions of its edges."""

    def __init__(self, spec: EscnSpec, radial: nn.Sequential) -> None:
        super().__init__()
        self._spec = spec
        self.radial = radial

    def forward(self, graph: Graph, edges: Edges) -> Tensor:
        degrees = self._spec.max_degree + 1
        of_order_zero = self.radial(edges.radial_inputs).unflatten(1, (degrees, self._spec.channels))
        return _sum_over_edges(graph, edges.rotation_back[:, :, :degrees] @ of_order_zero) / EMBEDDING_DIVISOR


class So2Convolution(nn.Module):
    """One linear layer for each order. Above order 0, its outputs are the real weights' and then the imaginary ones'.

    That of order 0 may have further outputs, which come first: the gates.
    """

    def __init__(self, spec: EscnSpec, by_order: Sequence[nn.Linear], channels: int) -> None:
        """`channels` are those of the output."""
        super().__init__()
        self._spec = spec
        self._channels = channels
        self.by_order = nn.Sequential(*by_order)

    def forward(self, features: Tensor, radial: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the gates and the features. `radial`, [edges, order × degree × channel], scales the inputs."""
        spec = self._spec
        counts = [len(spec.degrees(order)) for order in range(spec.max_order + 1)]
        parts = list(features.split([counts[0], *(2 * count for count in counts[1:])], dim=1))
        parts = [part.unflatten(1, (-1, count)).flatten(2) for part, count in zip(parts, counts, strict=True)]
        if radial is not None:
            scales = radial.split([part.shape[2] for part in parts], dim=1)
            parts = [part * scale[:, None] for part, scale in zip(parts, scales, strict=True)]

        of_zero = self.by_order[0](parts[0][:, 0])
        gate_count = of_zero.shape[1] - counts[0] * self._channels
        outputs = [of_zero[:, gate_count:]]
        for order in range(1, spec.max_order + 1):
            by_real, by_imaginary = self.by_order[order](parts[order]).chunk(2, dim=2)  # [edges, real or imaginary, ·]
            outputs.append(by_real[:, 0] - by_imaginary[:, 1])
            outputs.append(by_real[:, 1] + by_imaginary[:, 0])
        components = torch.cat(outputs, dim=1).unflatten(1, (len(spec.edge_components), self._channels))
        return of_zero[:, :gate_count], components


class Messages(nn.Module):
    """Rotates both ends' features into the edge's frame, applies two SO(2) convolutions, and rotates back."""

    def __init__(
        self, spec: EscnSpec, radial: nn.Sequential, first: So2Convolution, second: So2Convolution, grid: Grid | None
    ) -> None:
        """Without a grid, the activation between the convolutions is a gate."""
        super().__init__()
        self._spec = spec
        self.radial = radial
        self.first = first
        self.second = second
        self.grid = grid

    def forward(self, graph: Graph, edges: Edges, local: Tensor) -> Tensor:
        """`local` has the features of the owned atoms and of the ghosts."""
        both_ends = torch.cat([local.index_select(0, graph.senders), local.index_select(0, graph.receivers)], dim=2)
        gates, hidden = self.first(edges.rotation @ both_ends, self.radial(edges.radial_inputs))
        _, messages = self.second(self._activate(gates, hidden))
        return _sum_over_edges(graph, edges.rotation_back @ messages)

    def _activate(self, gates: Tensor, hidden: Tensor) -> Tensor:
        if self.grid is not None:
            bent = self.grid.from_grid @ silu(self.grid.to_grid @ hidden)
            return torch.cat([silu(gates)[:, None], bent[:, 1:]], dim=1)
        by_degree = torch.sigmoid(gates).chunk(self._spec.max_degree, dim=1)
        factors = torch.stack([by_degree[component.degree - 1] for component in self._spec.edge_components[1:]], dim=1)
        return torch.cat([silu(hidden[:, :1]), factors * hidden[:, 1:]], dim=1)
