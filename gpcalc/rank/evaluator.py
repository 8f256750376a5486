"""The sum of a list of terms over one rank's graph. It takes arrays and returns arrays, and knows no messages."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpcalc.backends.choice import make_geometry, make_peers
from gpcalc.domain.committee import ENERGY, FORCE, VIRIAL
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import RefusedElsewhere, Subdomain, build_subdomain
from gpcalc.errors import InputError
from gpcalc.graph.geometry import Edges
from gpcalc.graph.graph import Graph
from gpcalc.graph.shard import Shard
from gpcalc.graph.workspace import Workspace
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.terms import Contribution, Frame, Term, common_elements, most_hops
from gpcalc.transport.link import Link


class Totals(NamedTuple):
    """The sum of all terms for the owned atoms, in float64. Rows are in the order in which `rebuild` got the atoms."""

    energies: np.ndarray  # [owned], eV
    forces: np.ndarray  # [owned, 3], eV/Å
    virials: np.ndarray  # [owned, 6], eV, in Voigt order
    virial: np.ndarray  # [6], the sum of `virials`
    edge_counts: np.ndarray  # [owned], int32: the edges that each atom receives
    edges: Edges  # the graph's edges, by local rows; they hold only until the next evaluation
    heat_flux: np.ndarray | None  # [3], if velocities were given: this rank's share of the potential part
    members: np.ndarray | None  # of a committee: each member's rows as in `Contribution`, with the other terms added


class Evaluator:
    """Computes one rank's share of a sum of terms.

    Call `rebuild` with the atoms that this rank owns. Then call `evaluate` or `hessian_products` any number of times,
    for as long as the atoms' motion has not used up the skin. Every rank must make the same calls in the same order.

    Attributes:
        terms: The parts of the energy. At least one of them has a cutoff above zero.
        cutoff: The longest of the terms' cutoffs, in Å. The one graph that all terms get reaches that far.
        hops: Along how many edges in a row an atom's energy can depend on another atom, or None if there is no limit.
        elements: The atomic numbers that every term knows, in ascending order.
        info_keys: The entries of `atoms.info` that any term reads.
        workspace: The memory and the threads that the terms use.
        geometry: What turns positions into edge vectors, and their gradients into forces.
        shard: The neighbour lists in use. `rebuild` replaces them, and a caller may put others in their place.
    """

    def __init__(
        self, terms: Sequence[Term], skin: float, dtype: torch.dtype, link: Link, workspace: Workspace
    ) -> None:
        self.terms = list(terms)
        self.cutoff = max(term.cutoff for term in terms)
        self.hops = most_hops(terms)
        self.elements = common_elements(terms)
        self.info_keys = tuple(dict.fromkeys(key for term in terms for key in term.info_keys))
        self.geometry = make_geometry(self.cutoff, dtype, workspace)
        self._farthest_term = [term.cutoff for term in terms].index(self.cutoff)
        self._skin = skin
        self._link = link
        self.workspace = workspace
        self.shard: Shard | None = None

    @property
    def subdomain(self) -> Subdomain:
        """The neighbour list and the halo plan of the last rebuild."""
        assert self.shard is not None, "there has been no rebuild"
        return self.shard.subdomain

    def rebuild(
        self,
        ids: np.ndarray,
        numbers: np.ndarray,
        positions: np.ndarray,
        lattice: Lattice,
        origin: np.ndarray,
        composition: dict[int, int],
    ) -> None:
        """Take over some atoms, and find their neighbours within cutoff + skin, on this rank and on the others.

        Args:
            ids: [owned], the atoms' indices in the whole structure.
            numbers: [owned], their atomic numbers.
            positions: [owned, 3], in Å.
            lattice: The structure's cell and periodic directions.
            origin: [3], fractional: where the periodic directions are cut open.
            composition: The count of each atomic number in the whole structure.

        Raises:
            Refusal: If any rank finds the structure unusable, for instance far too dense.
        """
        self.shard = None  # the old list is freed before the new one is built
        peers = make_peers(self._link, self.workspace)
        try:
            with self.workspace.meter.phase("neighbours"):
                subdomain = build_subdomain(ids, numbers, positions, lattice, origin, self.cutoff, self._skin, peers)
        except InputError as error:
            raise Refusal(error) from None
        except RefusedElsewhere:
            raise Refusal(None) from None
        self.shard = Shard(subdomain, composition, self.geometry, self._link, self.workspace)

    def evaluate(
        self, positions: np.ndarray, cell: np.ndarray, info: dict[str, Any], velocities: np.ndarray | None = None
    ) -> Totals:
        """Return the energies, forces and virials of the owned atoms.

        Args:
            positions: [owned, 3], in Å, in the order in which `rebuild` got the atoms.
            cell: [3, 3], in Å.
            info: The entries of `atoms.info` that `info_keys` names.
            velocities: [owned, 3], in the same order, if the heat flux is wanted too.

        Raises:
            Refusal: If a model refuses the composition or the info, or has no heat flux.
        """
        frame = self._frame(positions, cell, info)
        if velocities is not None:
            frame.velocities = velocities[self.subdomain.order]
        parts = [term.evaluate(frame) for term in self.terms]
        energies, forces, virials, *_ = parts[0]
        for part in parts[1:]:
            energies = energies + part.energies
            forces = forces + part.forces
            virials = virials + part.virials

        edges = parts[self._farthest_term].edges
        assert edges is not None
        starts = edges.starts.cpu().numpy()
        order = frame.shard.given_order
        fluxes = [part.heat_flux for part in parts if part.heat_flux is not None]
        return Totals(
            energies=energies.take(order),
            forces=forces.take(order, axis=0),
            virials=virials.take(order, axis=0),
            virial=virials.sum(axis=0),
            edge_counts=(starts[1:] - starts[:-1]).astype(np.int32).take(order),
            edges=edges,
            heat_flux=np.sum(fluxes, axis=0) if fluxes else None,
            members=_members_with_others(parts, order),
        )

    def graph(self, positions: np.ndarray, cell: np.ndarray) -> Graph:
        """Return the graph that the terms would get."""
        assert self.shard is not None, "there has been no rebuild"
        graph, _ = self.shard.graph(positions, cell, info={})
        return graph

    def hessian_products(
        self, positions: np.ndarray, cell: np.ndarray, info: dict[str, Any], directions: np.ndarray
    ) -> np.ndarray:
        """Return the owned atoms' rows of the Hessian times each direction, in eV/Å².

        `directions` and the result are [owned, directions, 3], in float64. The rest is as in `evaluate`.
        """
        frame = self._frame(positions, cell, info)
        local_directions = directions[self.subdomain.order]
        products = self.terms[0].hessian_products(frame, local_directions)
        for term in self.terms[1:]:
            products += term.hessian_products(frame, local_directions)
        return products[frame.shard.given_order]

    def _frame(self, positions: np.ndarray, cell: np.ndarray, info: dict[str, Any]) -> Frame:
        assert self.shard is not None, "there has been no rebuild"
        return Frame(self.cutoff, self.shard, positions, cell, info)


def _members_with_others(parts: Sequence[Contribution], order: np.ndarray) -> np.ndarray | None:
    """A committee is the first term. The others count for each of its members."""
    members = parts[0].members
    if members is None:
        return None
    for part in parts[1:]:
        members[:, :, ENERGY] += part.energies
        members[:, :, FORCE] += part.forces
        members[:, :, VIRIAL] += part.virials
    return members.take(order, axis=1)
