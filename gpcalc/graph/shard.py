"""One rank's share of a structure between two rebuilds, which turns positions into graphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.batch import Batch
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import Edges, Geometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.transport.link import Link


class Shard:
    """A subdomain with what is needed to make its graph: the halo, and a back end's geometry.

    Attributes:
        batch: The whole structures that the subdomain joins, or None if it is a share of one.
        given_order: The rows that put an array in local order back into the order in which the atoms were given.
    """

    def __init__(
        self,
        subdomain: Subdomain,
        composition: dict[int, int],
        geometry: Geometry,
        link: Link,
        workspace: Workspace,
        batch: Batch | None = None,
    ) -> None:
        self.batch = batch
        self.given_order = np.argsort(subdomain.order)
        self.subdomain = subdomain
        self.geometry = geometry
        self.composition = composition
        self.workspace = workspace
        self.halo = Halo(subdomain.plan, link, workspace)
        self.numbers = torch.from_numpy(subdomain.numbers).to(workspace.device)
        self._ids = torch.from_numpy(subdomain.ids).to(workspace.device)

    def unwrapped(self, positions: np.ndarray, cell: np.ndarray) -> tuple[Lattice, np.ndarray, np.ndarray]:
        """Undo any wrapping into the cell since the rebuild, which keeps the sites' periodic shifts valid.

        Returns the lattice, the owned atoms' positions in local order, and the whole cells by which each was wrapped.
        """
        lattice = self.subdomain.lattice.deformed(cell)
        positions = positions[self.subdomain.order]
        wraps = lattice.wraps_since(lattice.fractional(positions), self.subdomain.reference)
        positions -= lattice.cartesian(wraps)
        return lattice, positions, wraps

    def graph(self, positions: np.ndarray, cell: np.ndarray, info: dict[str, Any]) -> tuple[Graph, Edges]:
        """The graph at these positions of the owned atoms, which come in the order that the subdomain was given.

        Every rank must call it, since it fetches the positions of the ghosts.
        """
        subdomain = self.subdomain
        meter = self.workspace.meter
        with meter.phase("neighbours"):
            lattice, positions, wraps = self.unwrapped(positions, cell)
        # [local, 3 coordinates and 3 wraps]
        local = self.halo.extend(torch.from_numpy(np.hstack([positions, wraps]))).numpy()
        with meter.phase("neighbours"):
            site_positions = local[subdomain.site_atoms, :3] + lattice.cartesian(subdomain.site_shifts)
            edges, sites = self.geometry.select(subdomain, site_positions, positions)

        def find_shifts() -> Tensor:
            """Few models need them, so they are worked out on demand."""
            shifts = subdomain.site_shifts[sites.cpu().numpy()] - local[edges.senders.cpu().numpy(), 3:]
            shifts += np.repeat(wraps, edges.starts.diff().cpu().numpy(), axis=0)
            return torch.from_numpy(shifts @ lattice.combination).round().long().to(edges.starts.device)

        graph = Graph(
            numbers=self.numbers,
            ids=self._ids,
            vectors=edges.vectors.detach().requires_grad_(),
            info=info,
            composition=self.composition,
            cell=cell,
            edge_starts=edges.starts,
            senders32=edges.senders,
            find_shifts=find_shifts,
            halo=self.halo,
            workspace=self.workspace,
        )
        return graph, edges
