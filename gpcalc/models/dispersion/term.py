"""One rank's share of the dispersion term. Its wide halo is planned on every step, and leaves the model's alone."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.choice import make_peers
from gpcalc.backends.pair_sums import PairSweeps
from gpcalc.catalogue.functionals import Dispersion
from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import surroundings
from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.kernels.ops.pairs import Attraction, Coordination, CoordinationForce
from gpcalc.models.dispersion.references import References
from gpcalc.transport.link import Link

DISPERSION_BYTES = 1000  # for each owned atom


class DispersionTerm:
    def __init__(self, parameters: Dispersion, link: Link, workspace: Workspace) -> None:
        self._parameters, self._link, self._workspace = parameters, link, workspace
        self._references = References([], parameters, workspace.device)

    def __call__(
        self, lattice: Lattice, positions: np.ndarray, numbers: np.ndarray, elements: Collection[int]
    ) -> np.ndarray:
        """[owned, energy, 3 forces and 6 virials], from the owned atoms. Every rank must call it."""
        with self._workspace.meter.phase("dispersion"):
            if self._references.numbers != sorted(elements):
                self._references = References(sorted(elements), self._parameters, self._workspace.device)
            sweeps, halo, kinds = self._plan(lattice, positions, np.searchsorted(self._references.numbers, numbers))
            if sweeps is not None:
                return self._sweep(sweeps, halo, kinds).cpu().numpy()
            for _ in range(2):
                halo.extend(kinds.new_empty(0, dtype=torch.float64))
            return np.empty((0, 10))

    def _plan(
        self, lattice: Lattice, positions: np.ndarray, kinds: np.ndarray
    ) -> tuple[PairSweeps | None, Halo, Tensor]:
        link, workspace = self._link, self._workspace
        reach, rows = max(self._parameters.cutoff, self._parameters.coordination_cutoff), lattice.fractional(positions)
        near = surroundings(np.column_stack([rows, kinds]), lattice, reach, make_peers(link, workspace))
        plan = HaloPlan(len(rows), 0, np.concatenate(near.offered), list(map(len, near.offered)), near.offer_sizes)
        fractional = np.add(near.site_shifts, near.rows[near.site_atoms, :3], out=near.site_shifts)
        arrays = lattice.cartesian(fractional), near.site_atoms, near.own_sites, near.rows[:, 3].astype(np.int64)
        del near, fractional
        sites, site_atoms, own_sites, local_kinds = (torch.from_numpy(array).to(workspace.device) for array in arrays)
        count = len(self._references.numbers)
        sweeps = PairSweeps(sites, site_atoms, own_sites, local_kinds, count, reach, workspace) if len(rows) else None
        return sweeps, Halo(plan, link, workspace), local_kinds

    def _sweep(self, sweeps: PairSweeps, halo: Halo, kinds: Tensor) -> Tensor:
        parameters, references = self._parameters, self._references

        def radius_sums(atoms: Tensor) -> Tensor:
            return references.radius_sums[kinds[atoms]]

        nothing = references.radius_sums.new_empty(len(kinds), 0)
        coordination = halo.extend(sweeps.sum(Coordination(parameters.coordination_cutoff), radius_sums, nothing)[:, 0])
        direct = sweeps.sum(
            Attraction(parameters.cutoff, parameters.fade),
            lambda atoms: references.attraction(kinds[atoms], coordination[atoms]),
            references.weights(kinds, coordination)[0],
        )
        slopes = halo.extend(direct[:, 1])[:, None]
        indirect = sweeps.sum(
            CoordinationForce(parameters.coordination_cutoff),
            lambda atoms: torch.cat(torch.broadcast_tensors(radius_sums(atoms), slopes[atoms, None]), dim=2),
            slopes,
        )
        return torch.cat([direct[:, :1], direct[:, 2:] + indirect], dim=1)
