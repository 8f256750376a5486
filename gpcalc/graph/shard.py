"""One rank's share of a structure between two rebuilds, which turns positions into graphs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import Subdomain
from gpcalc.graph.geometry import Edges, Geometry
from gpcalc.graph.graph import Graph
from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.transport.link import Link


class Shard:
    def __init__(
        self,
        subdomain: Subdomain,
        composition: dict[int, int],
        geometry: Geometry,
        link: Link,
        workspace: Workspace,
    ) -> None:
        self.subdomain, self._composition, self.geometry = subdomain, composition, geometry
        self._workspace, self._halo = workspace, Halo(subdomain.plan, link, workspace)
        self._numbers, self._ids = (
            torch.from_numpy(a).to(workspace.device) for a in (subdomain.numbers, subdomain.ids)
        )

    def unwrapped(self, positions: np.ndarray, cell: np.ndarray) -> tuple[Lattice, np.ndarray, np.ndarray]:
        """The lattice, and in local order the owned atoms' positions with any wrapping since the rebuild undone,
        which keeps the sites' shifts valid, and those wraps."""
        lattice, positions = self.subdomain.lattice.deformed(cell), positions[self.subdomain.order]
        wraps = lattice.wraps_since(lattice.fractional(positions), self.subdomain.reference)
        positions -= lattice.cartesian(wraps)
        return lattice, positions, wraps

    def graph(self, positions: np.ndarray, cell: np.ndarray, info: dict[str, Any]) -> tuple[Graph, Edges]:
        """`positions` are the owned atoms', in the order in which the subdomain was given them."""
        subdomain, meter = self.subdomain, self._workspace.meter
        with meter.phase("neighbours"):
            lattice, positions, wraps = self.unwrapped(positions, cell)
        local = self._halo.extend(torch.from_numpy(np.hstack([positions, wraps]))).numpy()
        with meter.phase("neighbours"):
            site_positions = local[subdomain.site_atoms, :3] + lattice.cartesian(subdomain.site_shifts)
            edges = self.geometry.select(subdomain, site_positions, positions)

        def find_shifts() -> Tensor:
            shifts = subdomain.site_shifts[edges.sites.cpu().numpy()] - local[edges.senders.cpu().numpy(), 3:]
            shifts += np.repeat(wraps, edges.starts.diff().cpu().numpy(), axis=0)
            return torch.from_numpy(shifts @ lattice.combination).round().long().to(edges.starts.device)

        graph = Graph(
            numbers=self._numbers,
            ids=self._ids,
            vectors=edges.vectors.detach().requires_grad_(),
            info=info,
            composition=self._composition,
            cell=cell,
            edge_starts=edges.starts,
            senders32=edges.senders,
            find_shifts=find_shifts,
            halo=self._halo,
            workspace=self._workspace,
        )
        return graph, edges
