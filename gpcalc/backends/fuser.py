"""Which fused form belongs to which kind of layer."""

from torch import nn

from gpcalc.backends.at_once import RunAtOnce
from gpcalc.backends.base import Backend
from gpcalc.graph.fuser import AttentionInputs, FusedAttention, FusedForm
from gpcalc.graph.graph import Graph
from gpcalc.nn.equivariant.interaction import Interaction, Readout


class BackendFuser:
    """The `Fuser` that a workspace brings to its layers."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend

    def fuse(self, layer: nn.Module) -> FusedForm:
        if isinstance(layer, Interaction | Readout):
            return RunAtOnce(layer, self._backend)
        raise NotImplementedError(f"no back end has a fused form of {type(layer).__name__}")

    def attention(self, graph: Graph, inputs: AttentionInputs) -> FusedAttention:
        return self._backend.attention(graph, inputs)
