"""The fused form of an `EdgeSum`: edges are taken in chunks, and each chunk is computed again in the reverse pass."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gpcalc.backends.base import Backend
from gpcalc.graph.fuser import LayerGradients, LayerInputs
from gpcalc.graph.graph import Graph
from gpcalc.nn.edge_sum import EdgeInputs, EdgeSum, edge_inputs
from gpcalc.nn.recompute import pull_back, tiles


class ChunkedEdgeSum:
    """It runs the layer's own torch code, so it saves memory and needs no kernel."""

    def __init__(self, layer: EdgeSum, backend: Backend) -> None:
        self._layer = layer
        self._backend = backend

    def _chunks(self, graph: Graph) -> Iterator[slice]:
        for edges in tiles(range(len(graph.vectors)), self._backend.edges_per_chunk(graph.workspace)):
            with graph.workspace.meter.phase("kernels"):
                yield edges

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        sums = inputs.vectors.new_zeros(graph.owned, *self._layer.shape)
        for edges in self._chunks(graph):
            messages = self._layer.messages(graph, edge_inputs(graph, inputs, edges))
            sums.index_add_(0, graph.receivers[edges], messages)
        return sums, []

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        grad_vectors = torch.empty_like(inputs.vectors)
        grad_features = None if inputs.features is None else torch.zeros_like(inputs.features)
        for edges in self._chunks(graph):
            grad_messages = grad_output.index_select(0, graph.receivers[edges])
            self._reverse_chunk(graph, edge_inputs(graph, inputs, edges), grad_messages, grad_vectors, grad_features)
        return LayerGradients(grad_vectors, grad_features, multipliers=None)

    def _reverse_chunk(
        self, graph: Graph, chunk: EdgeInputs, grad_messages: Tensor, grad_vectors: Tensor, grad_features: Tensor | None
    ) -> None:
        """Fill the chunk's part of `grad_vectors`, and add to `grad_features`."""

        def messages(vectors: Tensor, senders: Tensor | None = None, receivers: Tensor | None = None) -> Tensor:
            varied = chunk._replace(vectors=vectors, sender_features=senders, receiver_features=receivers)
            return self._layer.messages(graph, varied)

        if grad_features is None:
            (grad_vectors[chunk.edges],) = pull_back(messages, [chunk.vectors], grad_messages)
            return
        assert chunk.sender_features is not None and chunk.receiver_features is not None
        arguments = [chunk.vectors, chunk.sender_features, chunk.receiver_features]
        grad_vectors[chunk.edges], grad_senders, grad_receivers = pull_back(messages, arguments, grad_messages)
        grad_features.index_add_(0, graph.senders[chunk.edges], grad_senders)
        grad_features.index_add_(0, graph.receivers[chunk.edges], grad_receivers)
