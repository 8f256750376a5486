"""The fused interaction block. Interior atoms are computed while the halo is in flight, in both directions."""

from typing import Any

import torch
from torch import Tensor

from gpcalc.backends.cpu.messages import FusedMessages, Senders
from gpcalc.backends.cpu.nodes import GatedLinears
from gpcalc.backends.cpu.updates import LinearUpdate, ProductUpdate
from gpcalc.backends.gpu.messages import DeviceMessages
from gpcalc.backends.gpu.nodes import DeviceNodes
from gpcalc.backends.gpu.updates import DeviceLinearUpdate, DeviceProductUpdate
from gpcalc.graph.graph import Graph
from gpcalc.kernels.irreps import width
from gpcalc.nn.equivariant.linear import Linear

_ROWS_WORTH_KEEPING = 1000  # up to here the convolution's input is saved for the reverse pass, not recomputed

Nodes = GatedLinears | DeviceNodes
Messages = FusedMessages | DeviceMessages
Update = LinearUpdate | ProductUpdate | DeviceLinearUpdate | DeviceProductUpdate


class FusedInteraction:
    def __init__(self, nodes: Nodes, before: Linear, skip: Linear, messages: Messages, update: Update) -> None:
        self._nodes, self._messages, self._update = nodes, messages, update
        self._local_width, self._output_width = width(before.spec.outputs), width(skip.spec.outputs)

    def forward(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
        (features, multipliers), workspace, plan, dtype = inputs, graph.workspace, graph.halo.plan, vectors.dtype
        # In this order the ghosts lie beside the input, and the two leave one large hole in the arena when freed.
        keep_local = plan.owned + plan.ghosts <= _ROWS_WORTH_KEEPING
        ghosts = None if keep_local else workspace.empty((plan.ghosts, self._local_width), dtype)
        output = workspace.empty((plan.owned, self._output_width), dtype)
        use, saved = self._update.forward(graph, output, multipliers)
        local = workspace.empty((plan.owned + plan.ghosts, self._local_width), dtype)
        self._nodes.forward(features, [local, output], graph)

        arguments = Senders(graph.senders32, graph.numbers, local), vectors, graph, use
        arrived = graph.halo.start_fetch(local, local[plan.owned :])
        self._messages.forward(range(plan.interior), *arguments)
        arrived()
        self._messages.forward(range(plan.interior, plan.owned), *arguments)
        return output, [local if ghosts is None else ghosts.copy_(local[plan.owned :]), *saved]

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], vectors: Tensor, /, *inputs: Any
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        (features, multipliers), workspace, plan, dtype = inputs, graph.workspace, graph.halo.plan, vectors.dtype
        shape = plan.owned + plan.ghosts, self._local_width
        by_vector = workspace.empty(vectors.shape, dtype).zero_()
        by_local, local = workspace.empty(shape, dtype).zero_(), saved[0]
        if local.shape != shape:  # only the ghosts were kept
            local = workspace.empty(shape, dtype)
            self._nodes.forward(features, [local], graph)
            local[plan.owned :] = saved[0]

        provide, by_multiplier = self._update.reverse(graph, adjoint, saved[1:], multipliers)
        arguments = Senders(graph.senders32, graph.numbers, local), vectors, graph, provide, by_vector, by_local
        self._messages.reverse(range(plan.interior, plan.owned), *arguments)
        returned = graph.halo.start_return(by_local[plan.owned :], by_local)
        self._messages.reverse(range(plan.interior), *arguments)
        returned()
        del local, arguments, returned  # their space goes to the gradient
        return by_vector, self._nodes.reverse(features, [by_local, adjoint], graph), by_multiplier


class FusedFirstInteraction:
    """Features depend on the element alone, so they are tables by atomic number and senders become elements."""

    def __init__(self, embedding: Tensor, before: Linear, skip: Linear, messages: Messages, update: Update) -> None:
        self._numbers, self._messages, self._update = (
            torch.arange(len(embedding), device=embedding.device),
            messages,
            update,
        )
        with torch.no_grad():
            self._table, self._skip = before(embedding, self._numbers), skip(embedding, self._numbers)

    def _senders(self, graph: Graph) -> Senders:
        elements = graph.workspace.empty(graph.senders32.shape, torch.int32)
        torch.index_select(graph.numbers.int(), 0, graph.senders32, out=elements)
        return Senders(elements, self._numbers, self._table)

    def forward(self, graph: Graph, vectors: Tensor, /, *inputs: Any) -> tuple[Tensor, list[Tensor]]:
        output = graph.workspace.empty((graph.owned, self._skip.shape[1]), vectors.dtype)
        torch.index_select(self._skip, 0, graph.numbers[: graph.owned], out=output)
        use, saved = self._update.forward(graph, output, inputs[1])
        self._messages.forward(range(graph.owned), self._senders(graph), vectors, graph, use)
        return output, saved

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], vectors: Tensor, /, *inputs: Any
    ) -> tuple[Tensor, None, Tensor | None]:
        by_vector = graph.workspace.empty(vectors.shape, vectors.dtype).zero_()
        provide, by_multiplier = self._update.reverse(graph, adjoint, saved, inputs[1])
        self._messages.reverse(range(graph.owned), self._senders(graph), vectors, graph, provide, by_vector, None)
        return by_vector, None, by_multiplier


class FusedReadout:
    def __init__(self, nodes: Nodes, linear: Linear) -> None:
        self._nodes, self._width = nodes, width(linear.spec.outputs)

    def forward(self, graph: Graph, vectors: Tensor, /, *inputs: Tensor) -> tuple[Tensor, list[Tensor]]:
        output = vectors.new_empty(graph.owned, self._width)
        self._nodes.forward(inputs[0], [output], graph)
        return output, []

    def reverse(
        self, graph: Graph, adjoint: Tensor, saved: list[Tensor], vectors: Tensor, /, *inputs: Tensor
    ) -> tuple[None, Tensor]:
        return None, self._nodes.reverse(inputs[0], [adjoint], graph)
