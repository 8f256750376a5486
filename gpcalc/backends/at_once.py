"""A block or a readout under autograd, as in a user's own model: each call writes a small plan, and runs it once."""

from collections.abc import Sequence

from torch import Tensor, nn

from gpcalc.backends.base import Backend, GraphArrays
from gpcalc.backends.interaction import NodeArrays, plan_layer
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Array
from gpcalc.backends.writer import PlanWriter
from gpcalc.graph.fuser import LayerGradients, LayerInputs
from gpcalc.graph.graph import Graph
from gpcalc.nn.equivariant.interaction import Interaction, Readout


class RunAtOnce:
    """It follows `graph.fuser.FusedForm`."""

    def __init__(self, layer: Interaction | Readout, backend: Backend) -> None:
        self._backend = backend
        self._layer = plan_layer(layer, backend)
        self._reads_edges = isinstance(layer, Interaction)
        self._is_first_block = isinstance(layer.entry, nn.Embedding)

    def forward(self, graph: Graph, inputs: LayerInputs) -> tuple[Tensor, list[Tensor]]:
        writer = self._writer(graph, inputs.vectors)
        output, saved = self._layer.forward(writer, NodeArrays(inputs.features, inputs.multipliers))
        placement = self._run(writer, results=[output, *saved])
        return placement.tensor(output), [placement.tensor(array) for array in saved]

    def reverse(self, graph: Graph, inputs: LayerInputs, saved: list[Tensor], grad_output: Tensor) -> LayerGradients:
        writer = self._writer(graph, inputs.vectors)
        edges = len(inputs.vectors) if self._reads_edges else 0
        grad_vectors = graph.workspace.empty((edges, 3), inputs.vectors.dtype).zero_()
        node_inputs = NodeArrays(inputs.features, inputs.multipliers)
        gradients = self._layer.reverse(writer, node_inputs, list(saved), grad_output, grad_vectors)
        placement = self._run(writer, results=[array for array in gradients if array is not None])
        features, multipliers = (None if array is None else placement.tensor(array) for array in gradients)
        return LayerGradients(grad_vectors if self._reads_edges else None, features, multipliers)

    def _writer(self, graph: Graph, vectors: Tensor) -> PlanWriter:
        arrays = GraphArrays(
            numbers=graph.numbers,
            composition=graph.composition,
            edge_bounds=graph.host_starts,
            most_neighbours=graph.most_neighbours,
            edge_starts=graph.edge_starts,
            senders=graph.senders32,
            sender_numbers=graph.numbers.int().index_select(0, graph.senders32) if self._is_first_block else None,
            vectors=vectors,
            halo=graph.halo,
            workspace=graph.workspace,
        )
        return PlanWriter(self._backend, arrays)

    def _run(self, writer: PlanWriter, results: Sequence[Array]) -> Placement:
        placement = Placement(writer.plan, results)
        replay = self._backend.compile(writer.plan, placement)
        replay()
        return placement
