"""The edge-wise steps of UMA, on fairchem's own layers."""

from typing import Any

import torch
from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.nn.edge_sum import EdgeInputs, EdgeSum


class EdgeFrames(nn.Module):
    """What every edge-wise step derives from an edge: its radial features and the rotation into its frame."""

    def __init__(self, backbone: Any) -> None:
        super().__init__()
        self.expansion = backbone.distance_expansion
        self.envelope = backbone.envelope
        self.wigner = backbone.wigner_data
        self.source = backbone.source_embedding
        self.target = backbone.target_embedding
        self._cutoff = backbone.cutoff
        self._max_degree = backbone.lmax
        # The rows of a rotation that are kept: the orders up to mmax, sorted by order.
        identity = torch.eye((backbone.lmax + 1) ** 2, dtype=torch.float64)
        self._rows = (backbone.mappingReduced.to_m.double() @ identity[backbone.coefficient_index]).argmax(dim=1)

    def forward(
        self, vectors: Tensor, sender_numbers: Tensor, receiver_numbers: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the radial features, the rotation, and the rotation back times the cutoff's envelope."""
        from fairchem.core.models.uma.common.quaternion.wigner_d_hybrid import axis_angle_wigner_hybrid

        # fairchem draws each frame's roll at random. A fixed one is the same on any rank, and in the reverse pass.
        distances = vectors.norm(dim=1)
        rolls = torch.zeros_like(distances)
        wigner = self.wigner
        rotation, _ = axis_angle_wigner_hybrid(
            vectors, self._max_degree, rolls, wigner.coeffs, wigner.U_blocks, wigner.custom_kernels
        )
        rotation = rotation.index_select(1, self._rows)
        features = torch.cat([self.expansion(distances), self.source(sender_numbers), self.target(receiver_numbers)], 1)
        return features, rotation, rotation.mT * self.envelope(distances / self._cutoff)[:, None, None]


class EdgeStep(EdgeSum):
    """The sum over an atom's edges in one of UMA's blocks, or in its edge-degree embedding, which takes no features."""

    def __init__(self, frames: EdgeFrames, layer: nn.Module, shape: tuple[int, int]) -> None:
        """`layer` is a block's `Edgewise`, or the `EdgeDegreeEmbedding`. `shape` is (components, channels)."""
        super().__init__(shape)
        self.frames = frames
        self.layer: Any = layer

    def messages(self, graph: Graph, inputs: EdgeInputs) -> Tensor:
        """Rotate both ends' features into the edge's frame, apply two SO(2) convolutions, and rotate back."""
        sender_numbers = graph.numbers[graph.senders[inputs.edges]]
        receiver_numbers = graph.numbers[graph.receivers[inputs.edges]]
        radial_features, rotation, rotation_back = self.frames(inputs.vectors, sender_numbers, receiver_numbers)
        if inputs.multipliers is not None:
            rotation_back = rotation_back * inputs.multipliers[:, None, None]

        layer = self.layer
        if inputs.sender_features is None or inputs.receiver_features is None:
            radial = layer.rad_func(radial_features).unflatten(1, (-1, self.shape[1]))
            return rotation_back[:, :, : radial.shape[1]] / layer.rescale_factor @ radial
        both_ends = torch.cat([inputs.sender_features, inputs.receiver_features], dim=2)
        hidden, gates = layer.so2_conv_1(rotation @ both_ends, radial_features)
        return rotation_back @ layer.so2_conv_2(layer.act(gates, hidden))
