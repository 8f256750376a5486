"""The edge-wise steps of UMA. The fused form takes edges in chunks, and computes each again in the reverse pass."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.backends.gpu import tiles
from gpcalc.backends.gpu.selfcheck import pull_back
from gpcalc.graph.graph import Graph
from gpcalc.nn.fusable import Fusable, FusedForm

_EDGES_PER_THREAD, _EDGES_ON_A_GPU = 1024, 32768


class EdgeFrames(nn.Module):
    """What every edge-wise step derives from an edge: its radial features and the rotation into its frame."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.expansion, self.envelope, self.wigner = (
            backbone.distance_expansion,
            backbone.envelope,
            backbone.wigner_data,
        )
        self.source, self.target = backbone.source_embedding, backbone.target_embedding
        self._cutoff, self._max_degree = backbone.cutoff, backbone.lmax
        # It keeps the orders up to mmax, sorted by order.
        identity = torch.eye((backbone.lmax + 1) ** 2, dtype=torch.float64)
        self._rows = (backbone.mappingReduced.to_m.double() @ identity[backbone.coefficient_index]).argmax(dim=1)

    def forward(
        self, vectors: Tensor, sender_numbers: Tensor, receiver_numbers: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Features, the rotation, and the rotation back times the cutoff's envelope."""
        from fairchem.core.models.uma.common.quaternion.wigner_d_hybrid import axis_angle_wigner_hybrid

        # fairchem draws each frame's roll at random. A fixed one is the same on any rank, and in the reverse pass.
        distances, tables = vectors.norm(dim=1), (self.wigner.coeffs, self.wigner.U_blocks, self.wigner.custom_kernels)
        rotation = axis_angle_wigner_hybrid(vectors, self._max_degree, torch.zeros_like(distances), *tables)[0]
        rotation = rotation.index_select(1, self._rows)
        features = torch.cat([self.expansion(distances), self.source(sender_numbers), self.target(receiver_numbers)], 1)
        return features, rotation, rotation.mT * self.envelope(distances / self._cutoff)[:, None, None]


class EdgeSum(Fusable):
    """step(graph, local features, each edge's weight) = Σ_edges weight · message. Either input may be None."""

    def __init__(self, frames: EdgeFrames, layer: nn.Module, shape: tuple[int, int]) -> None:
        """`layer` is a block's `Edgewise`, or for the step that takes no features, the `EdgeDegreeEmbedding`."""
        super().__init__()
        self.frames, self.shape = frames, shape
        self.layer: Any = layer

    def messages(self, graph: Graph, edges: slice, weights: Tensor | None, vectors: Tensor, *ends: Tensor) -> Tensor:
        """[edges, component, channel], from those edges' vectors and the features of their `ends`."""
        numbers = (graph.numbers[atoms[edges]] for atoms in (graph.senders, graph.receivers))
        (features, rotation, back), layer = self.frames(vectors, *numbers), self.layer
        back = back if weights is None else back * weights[edges, None, None]
        if not ends:
            radial = layer.rad_func(features).unflatten(1, (-1, self.shape[1]))
            return back[:, :, : radial.shape[1]] / layer.rescale_factor @ radial
        hidden, gates = layer.so2_conv_1(rotation @ torch.cat(ends, dim=2), features)
        return back @ layer.so2_conv_2(layer.act(gates, hidden))

    def plain(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> Tensor:
        (local, weights), sums = inputs, vectors.new_zeros(graph.owned, *self.shape)
        if not len(vectors):  # fairchem's layers take no empty input
            return sums + vectors.sum()
        messages = self.messages(graph, slice(None), weights, vectors, *_ends(graph, slice(None), local))
        return sums.index_add(0, graph.receivers, messages)

    def fuse(self) -> FusedForm:
        return _Chunked(self)


def _ends(graph: Graph, edges: slice, local: Tensor | None) -> list[Tensor]:
    return [] if local is None else [local.index_select(0, atoms[edges]) for atoms in (graph.senders, graph.receivers)]


class _Chunked:
    def __init__(self, step: EdgeSum) -> None:
        self._step = step

    @staticmethod
    def _chunks(graph: Graph) -> Iterator[slice]:
        size = _EDGES_PER_THREAD * graph.workspace.team.size if graph.vectors.is_cpu else _EDGES_ON_A_GPU
        for edges in tiles(range(len(graph.vectors)), size):
            with graph.workspace.meter.phase("kernels"):
                yield edges

    def forward(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
        (local, weights), sums = inputs, vectors.new_zeros(graph.owned, *self._step.shape)
        for edges in self._chunks(graph):
            messages = self._step.messages(graph, edges, weights, vectors[edges], *_ends(graph, edges, local))
            sums.index_add_(0, graph.receivers[edges], messages)
        return sums, []

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], vectors: Tensor, /, *inputs: Any
    ) -> tuple[Tensor, Tensor | None, None]:
        local, weights = inputs
        by_vector, by_local = torch.empty_like(vectors), None if local is None else torch.zeros_like(local)
        for edges in self._chunks(graph):
            by_vector[edges], *by_ends = pull_back(
                partial(self._step.messages, graph, edges, weights),
                [vectors[edges], *_ends(graph, edges, local)],
                adjoint.index_select(0, graph.receivers[edges]),
            )
            if by_local is not None:
                for atoms, gradient in zip((graph.senders, graph.receivers), by_ends, strict=True):
                    by_local.index_add_(0, atoms[edges], gradient)
        return by_vector, by_local, None
