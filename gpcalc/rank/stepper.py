"""One rank's part of a step: run the model, and derive forces or second derivatives."""

import numpy as np
import torch
from torch import Tensor, nn

from gpcalc.graph.graph import Graph
from gpcalc.graph.shard import Shard
from gpcalc.graph.workspace import dtype_name
from gpcalc.models.contract import owned_energies
from gpcalc.models.dispersion.term import DispersionTerm
from gpcalc.protocol.messages import Curve, Step, Stepped
from gpcalc.rank.contacts import closest_implausible_pair

_DISPLACEMENT = 1e-5  # Å


class Stepper:
    def __init__(self, shard: Shard, dispersion: DispersionTerm | None) -> None:
        self._shard, self._dispersion = shard, dispersion
        self._driver_order = np.argsort(shard.subdomain.order)

    def evaluate(self, model: nn.Module, step: Step) -> Stepped:
        graph, edges = self._shard.graph(step.positions, step.cell, step.info)
        energies = owned_energies(model, graph)
        (gradient,) = graph.chain.gradient(energies.sum(), [graph.vectors])
        owned, per_atom = self._forces_and_virials(graph, gradient), energies.detach().double().cpu().numpy()
        if self._dispersion is not None:
            extra = self._disperse(graph, step)
            owned, per_atom = owned + extra[:, 1:], per_atom + extra[:, 0]

        order = self._driver_order
        per_atom = per_atom[order]
        return Stepped(
            energies=per_atom,
            forces=owned[order, :3],
            virials=owned[order, 3:].astype(dtype_name(gradient.dtype)),
            edge_counts=np.diff(graph.host_starts).astype(np.int32)[order],
            energy=float(per_atom.sum()),
            virial=owned[:, 3:].sum(axis=0),
            close_pair=closest_implausible_pair(self._shard.subdomain, edges),
            ghosts=graph.halo.plan.ghosts,
        )

    def hessian_products(self, model: nn.Module, curve: Curve) -> np.ndarray:
        """[owned, directions, 3]. One differentiable reverse pass serves all directions."""
        graph, _ = self._shard.graph(curve.positions, curve.cell, curve.info)
        graph.workspace = graph.workspace.with_kernels(fused=False)
        (slopes,) = graph.chain.gradient(owned_energies(model, graph).sum(), [graph.vectors], create_graph=True)
        owned_directions = curve.directions[self._shard.subdomain.order]
        directions = graph.halo.extend(torch.from_numpy(owned_directions)).to(slopes.device)
        products = np.empty_like(curve.directions)
        for index, direction in enumerate(directions.unbind(1)):
            stretch = (direction[graph.senders] - direction[graph.receivers]).to(slopes.dtype)
            (gradient,) = graph.chain.gradient((slopes * stretch).sum(), [graph.vectors], retain_graph=True)
            product = -self._forces_and_virials(graph, gradient)[:, :3]
            if self._dispersion is not None:
                product += self._dispersion_product(graph, curve, owned_directions[:, index])
            products[:, index] = product[self._driver_order]
        return products

    def _disperse(self, graph: Graph, step: Step, displacements: np.ndarray | float = 0.0) -> np.ndarray:
        assert self._dispersion is not None
        lattice, positions, _ = self._shard.unwrapped(step.positions, step.cell)
        numbers = self._shard.subdomain.numbers[: graph.owned]
        return self._dispersion(lattice, positions + displacements, numbers, graph.composition)

    def _dispersion_product(self, graph: Graph, step: Step, direction: np.ndarray) -> np.ndarray:
        """A central difference of its analytic forces. They are float64, so eight digits are left."""
        largest = float(graph.halo.link.all_gather(torch.tensor(abs(direction).max(initial=0))).max())
        size = _DISPLACEMENT / (largest or 1)
        ahead, behind = (self._disperse(graph, step, sign * size * direction)[:, 1:4] for sign in (1, -1))
        return (behind - ahead) / (2 * size)

    def _forces_and_virials(self, graph: Graph, gradient: Tensor) -> np.ndarray:
        with graph.workspace.meter.phase("neighbours"):
            rows = self._shard.geometry.spread(graph, gradient)
        return graph.halo.fold(rows).cpu().numpy()
