"""The potential part of the heat flux under autograd. `backends/heat_flux.py` has the formula.

Both functions take the velocities of the owned atoms and the ghosts, and return what this rank's edges add, as [3].
Every rank must call them.
"""

import dataclasses

import torch
from torch import Tensor, nn

from gpcalc.errors import NoHeatFlux
from gpcalc.graph.graph import Graph
from gpcalc.models.contract import owned_energies
from gpcalc.nn.equivariant.interaction import Interaction
from gpcalc.nn.equivariant.stack import Stack
from gpcalc.nn.equivariant.walk import StackWalk
from gpcalc.rank.refusal import Refusal

_TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-10}  # relative, of a gradient that is computed twice


def flux_of_stack(stack: Stack, graph: Graph, displacements: Tensor) -> Tensor:
    """For a built-in network. The velocities must come as small displacements, and the result is scaled alike."""
    stretches = (displacements[graph.senders] - displacements[graph.receivers]).to(graph.vectors.dtype)
    ahead = _Recording()
    behind = _Recording()
    with torch.no_grad():
        ahead.energies(stack, dataclasses.replace(graph, vectors=graph.vectors + stretches))
        behind.energies(stack, dataclasses.replace(graph, vectors=graph.vectors - stretches))

    changes = {block: (features - behind.features[block]) / 2 for block, features in ahead.features.items()}
    walk = _Probing(changes, graph)
    grad_vectors, carried = graph.chain.gradient(walk.energies(stack, graph).sum(), [graph.vectors, walk.probes])
    return _over_edges(graph, grad_vectors, displacements, carried)


def flux_of_local_model(model: nn.Module, graph: Graph, velocities: Tensor) -> Tensor:
    """For the user's model, if an atom's energy depends only on the edges that it receives. The virial form is exact.

    That is tested by giving each atom's energy a weight. An edge's gradient must then change by its receiver's weight.

    Raises:
        Refusal: If the model is not of that kind.
    """
    energies = owned_energies(model, graph)
    scrambled = (graph.ids[: graph.owned].double() * 0.6180339887 % 1).to(energies.dtype)  # no two atoms get the same
    weights = 1 + scrambled
    (grad_vectors,) = graph.chain.gradient(energies.sum(), [graph.vectors], retain_graph=True)
    (weighted,) = graph.chain.gradient((weights * energies).sum(), [graph.vectors])

    error = (weighted - weights[graph.receivers, None] * grad_vectors).norm()
    error, size = graph.halo.link.sum(torch.stack([error, grad_vectors.norm()]).cpu())
    if error > _TOLERANCES[grad_vectors.dtype] * size:
        raise Refusal(
            NoHeatFlux(
                f"gpcalc has no exact heat flux for {type(model).__name__}, because an atom's energy depends on more "
                "than the edges that it receives, as when a model passes messages or sums over all atoms"
            )
        )
    return _over_edges(graph, grad_vectors, velocities, carried=0.0)


def _over_edges(graph: Graph, grad_vectors: Tensor, velocities: Tensor, carried: Tensor | float) -> Tensor:
    powers = torch.linalg.vecdot(grad_vectors.double(), velocities[graph.senders]) + carried
    return -powers @ graph.vectors.detach().double()


class _Recording(StackWalk):
    """Keeps the input of each convolution."""

    def __init__(self) -> None:
        self.features: dict[Interaction, Tensor] = {}

    def convolve(self, block: Interaction, graph: Graph, local: Tensor) -> Tensor:
        self.features[block] = local
        return super().convolve(block, graph, local)


class _Probing(StackWalk):
    """Each edge adds its probe, which is zero, times its sender's change. A probe's gradient is what it carries."""

    def __init__(self, changes: dict[Interaction, Tensor], graph: Graph) -> None:
        self._changes = changes
        self.probes = graph.vectors.new_zeros(len(graph.vectors), requires_grad=True)

    def convolve(self, block: Interaction, graph: Graph, local: Tensor) -> Tensor:
        sender_features = local[graph.senders] + self.probes[:, None] * self._changes[block][graph.senders]
        return block.messages(graph, sender_features, graph.vectors)
