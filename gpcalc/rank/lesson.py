"""The results of some structures during training, and the gradient of their loss.

Forces and stresses are linear in the gradients of the edge vectors. So their part of the loss changes with the weights
as the energy's slope does along one *stretch* of the edges, which is made of the errors. That slope is a central
difference: the energy with the edges stretched forwards, less that with them stretched backwards. So only first
derivatives are needed, and a step is three passes: one for the forces, and two for the weights.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.training import TrainingWalk
from gpcalc.domain.conventions import VOIGT
from gpcalc.graph.geometry import Geometry
from gpcalc.graph.graph import Graph
from gpcalc.learning.examples import Values, Weights
from gpcalc.learning.loss import derivatives_of

# Å, of a structure's most stretched edge. Rounding and the third derivative then give errors of about the same size.
_LONGEST_STRETCH = {torch.float32: 1e-2, torch.float64: 2e-5}


class Member(NamedTuple):
    """One structure of a graph. Its owned atoms follow each other there."""

    atoms: int  # on all ranks
    volume: float  # Å³, or zero
    labels: Values  # the forces are those of the owned atoms, in the graph's order
    shares: Weights  # in the loss


class Lesson:
    """One graph's passes. If it has ghosts, it is one rank's part of one structure, and every rank must do the same.

    Args:
        walk: It must have begun the step.
        graph: The atoms and edges of the members.
        geometry: What turns the graph's gradients into forces.
        members: The structures, in the graph's order.

    Attributes:
        found: The results of each member.
    """

    def __init__(self, walk: TrainingWalk, graph: Graph, geometry: Geometry, members: Sequence[Member]) -> None:
        self._walk = walk
        self._graph = graph
        self._members = members
        counts = torch.tensor([len(member.labels.forces) for member in members])
        self._member_of_atom = torch.repeat_interleave(counts).to(graph.vectors.device)

        energies, forces_and_virials = self._evaluate(geometry)
        per_atom = torch.column_stack([energies, forces_and_virials[:, 3:]])
        sums = torch.stack([part.sum(dim=0) for part in per_atom.cpu().split(counts.tolist())])
        totals = graph.halo.link.sum(sums).numpy()  # [members, the energy and 6 virials]
        forces = forces_and_virials[:, :3].cpu().split(counts.tolist())
        self.found = [
            Values(float(total[0]), own.numpy().copy(), total[1:] / member.volume if member.volume else None)
            for member, total, own in zip(members, totals, forces, strict=True)
        ]

    def _evaluate(self, geometry: Geometry) -> tuple[Tensor, Tensor]:
        graph = replace(self._graph, vectors=self._graph.vectors.detach().requires_grad_())
        weights = self._walk.weights()
        for weight in weights:
            weight.requires_grad_(False)
        energies = self._walk.pass_over(graph)
        (grad_vectors,) = graph.chain.gradient(energies.sum(), [graph.vectors])
        for weight in weights:
            weight.requires_grad_()
        return energies.detach(), graph.halo.fold(geometry.spread(graph, grad_vectors))

    def add_gradients(self) -> None:
        """Add those of the loss to the weights'."""
        graph = self._graph
        derivatives = [
            derivatives_of(found, member.labels, member.shares, member.atoms)
            for found, member in zip(self.found, self._members, strict=True)
        ]
        member_of_edge = self._member_of_atom[graph.receivers]
        stretches = self._stretches(derivatives, member_of_edge)

        # Each structure takes a step of its own, so its gradient does not depend on what shares its graph.
        longest = stretches.new_zeros(len(derivatives)).scatter_reduce(0, member_of_edge, stretches.norm(dim=1), "amax")
        longest = graph.halo.link.all_gather(longest.cpu()).amax(dim=0).to(longest)
        sizes = longest / _LONGEST_STRETCH[graph.vectors.dtype]
        steps = stretches / torch.where(sizes > 0, sizes, 1)[member_of_edge, None]
        of_energies = sizes.new_tensor([derivative.energy for derivative in derivatives])
        for sign in (1, -1):
            moved = replace(graph, vectors=(graph.vectors.detach() + sign * steps).to(graph.vectors.dtype))
            factors = (of_energies + sign * sizes)[self._member_of_atom] / 2
            moved.chain.tie(factors @ self._walk.pass_over(moved)).backward()
            graph.workspace.meter.tick()

    def _stretches(self, derivatives: list[Values], member_of_edge: Tensor) -> Tensor:
        """Return [edges, 3]: the derivative of the loss with respect to the gradient of each edge's vector."""
        graph = self._graph
        device = graph.vectors.device
        of_forces = torch.from_numpy(np.concatenate([derivative.forces for derivative in derivatives]))
        of_forces = graph.halo.extend(of_forces).to(device)
        stretches = of_forces.index_select(0, graph.receivers) - of_forces.index_select(0, graph.senders)

        strains = np.zeros((len(derivatives), 3, 3))
        for strain, derivative, member in zip(strains, derivatives, self._members, strict=True):
            if derivative.stress is not None:
                strain[tuple(np.transpose(VOIGT))] = derivative.stress / member.volume
        strains = (strains + strains.swapaxes(1, 2)) / 2
        vectors = graph.vectors.detach().double()
        return stretches + (torch.from_numpy(strains).to(device)[member_of_edge] * vectors[:, None]).sum(dim=2)
