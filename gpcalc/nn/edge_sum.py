"""A sum over each atom's edges of messages that are written in plain torch."""

from typing import NamedTuple

from torch import Tensor

from gpcalc.graph.fuser import LayerInputs
from gpcalc.graph.graph import Graph
from gpcalc.nn.fusable import Fusable


class EdgeInputs(NamedTuple):
    """What the messages of some consecutive edges are made from. Each tensor has one row for each of those edges."""

    edges: slice  # which of the graph's edges they are
    vectors: Tensor
    multipliers: Tensor | None
    sender_features: Tensor | None
    receiver_features: Tensor | None


class EdgeSum(Fusable):
    """layer(graph, features, multipliers)[atom] = Σ over the atom's edges of `messages`.

    `features` has a row for each local atom, and `multipliers` a number for each edge. Either may be None. The
    multipliers are constants: the fused form gives them no gradient. That form takes the edges in chunks, and
    computes each chunk again in the reverse pass, so the messages of all edges never exist at once.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape  # of one message

    def messages(self, graph: Graph, inputs: EdgeInputs) -> Tensor:
        """[edges, *shape]. There is always at least one edge."""
        raise NotImplementedError

    def plain(self, graph: Graph, inputs: LayerInputs) -> Tensor:
        sums = inputs.vectors.new_zeros(graph.owned, *self.shape)
        if len(inputs.vectors) == 0:
            return sums + inputs.vectors.sum()  # which is zero, but keeps the result in autograd
        messages = self.messages(graph, edge_inputs(graph, inputs, slice(None)))
        return sums.index_add(0, graph.receivers, messages)


def edge_inputs(graph: Graph, inputs: LayerInputs, edges: slice) -> EdgeInputs:
    """Gather what `edges` need from a layer's inputs."""
    multipliers = None if inputs.multipliers is None else inputs.multipliers[edges]
    if inputs.features is None:
        return EdgeInputs(edges, inputs.vectors[edges], multipliers, sender_features=None, receiver_features=None)
    return EdgeInputs(
        edges,
        inputs.vectors[edges],
        multipliers,
        sender_features=inputs.features.index_select(0, graph.senders[edges]),
        receiver_features=inputs.features.index_select(0, graph.receivers[edges]),
    )
