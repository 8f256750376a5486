"""One rank's share of the dispersion term. Its wide halo is planned on every step, and leaves the model's alone."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpcalc.backends.pair_sums import PairSweeps
from gpcalc.catalogue.functionals import Dispersion
from gpcalc.domain.conventions import VOIGT
from gpcalc.domain.halo_plan import HaloPlan
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import surroundings
from gpcalc.graph.halo import Halo
from gpcalc.graph.workspace import Workspace
from gpcalc.models.dispersion.references import References
from gpcalc.models.dispersion.sweeps import (
    attraction_sum,
    attraction_sum_with_moment,
    coordination_force_sum,
    coordination_rate_sum,
    coordination_sum,
)
from gpcalc.transport.link import Link

DISPERSION_BYTES = 1000  # for each owned atom
_EXCHANGES = 2  # in `_sweep`


class _Surroundings(NamedTuple):
    """The atoms within reach of a rank's own."""

    sweeps: PairSweeps | None  # None if the rank owns no atom
    halo: Halo
    kinds: Tensor  # [local]: each atom's element, as an index into those present


class DispersionTerm:
    """The D3(BJ) energy of a rank's atoms, with its analytic forces and virials, in float64."""

    def __init__(self, parameters: Dispersion, workspace: Workspace) -> None:
        self._parameters = parameters
        self._workspace = workspace
        self._references = References([], parameters, workspace.device)

    def __call__(
        self,
        link: Link,
        lattice: Lattice,
        positions: np.ndarray,
        numbers: np.ndarray,
        elements: Collection[int],
        velocities: np.ndarray | None = None,
    ) -> np.ndarray:
        """[owned, the energy, 3 forces and 6 virials], from the owned atoms. Every rank of `link` must call it.

        `elements` are those of the whole structure. With `velocities`, three more columns add up to the potential part
        of the heat flux.
        """
        with self._workspace.meter.phase("dispersion"):
            if self._references.numbers != sorted(elements):
                self._references = References(sorted(elements), self._parameters, self._workspace.device)
            own_kinds = np.searchsorted(self._references.numbers, numbers)
            sweeps, halo, kinds = self._gather(link, lattice, positions, own_kinds)
            local_velocities = None
            if velocities is not None:
                local_velocities = halo.extend(torch.from_numpy(velocities).to(kinds.device))
            if sweeps is not None:
                return self._sweep(sweeps, halo, kinds, local_velocities).cpu().numpy()
            for _ in range(_EXCHANGES):  # the other ranks wait for this one's part in them
                halo.extend(kinds.new_empty(0, dtype=torch.float64))
            return np.empty((0, 10 if velocities is None else 13))

    def _gather(self, link: Link, lattice: Lattice, positions: np.ndarray, kinds: np.ndarray) -> _Surroundings:
        """Fetch the atoms within reach from the other ranks, and sort them and their images for the sweeps."""
        workspace = self._workspace
        reach = max(self._parameters.cutoff, self._parameters.coordination_cutoff)
        rows = np.column_stack([lattice.fractional(positions), kinds])
        near = surroundings(rows, lattice, reach, link.rank, link.size, link.all_to_all)
        plan = HaloPlan(
            owned=len(positions),
            interior=0,
            send_rows=np.concatenate(near.offered),
            send_counts=[len(offer) for offer in near.offered],
            receive_counts=near.offer_sizes,
        )

        def on_device(array: np.ndarray) -> Tensor:
            return torch.from_numpy(array).to(workspace.device)

        # A wide cutoff makes many sites, so their shifts are overwritten, and freed before the sites are sorted.
        fractional = np.add(near.site_shifts, near.rows[near.site_atoms, :3], out=near.site_shifts)
        sites = on_device(lattice.cartesian(fractional))
        site_atoms = on_device(near.site_atoms)
        own_sites = on_device(near.own_sites)
        local_kinds = on_device(near.rows[:, 3].astype(np.int64))
        del near, fractional

        sweeps = None
        if len(positions) > 0:
            kind_count = len(self._references.numbers)
            sweeps = PairSweeps(sites, site_atoms, own_sites, local_kinds, kind_count, reach, workspace)
        return _Surroundings(sweeps, Halo(plan, link, workspace), local_kinds)

    def _sweep(self, sweeps: PairSweeps, halo: Halo, kinds: Tensor, velocities: Tensor | None) -> Tensor:
        """The three sums of `sweeps.py`, with an exchange after each of the first two."""
        parameters = self._parameters
        references = self._references

        def radius_sums(atoms: Tensor) -> Tensor:
            return references.radius_sums[kinds[atoms]]

        no_values = references.radius_sums.new_empty(len(kinds), 0)
        counted = sweeps.sum(coordination_sum(parameters.coordination_cutoff), own=radius_sums, others=no_values)
        coordination = halo.extend(counted[:, 0])

        def attraction_values(atoms: Tensor) -> Tensor:
            return references.attraction(kinds[atoms], coordination[atoms])

        weights, _ = references.weights(kinds, coordination)
        attraction = attraction_sum if velocities is None else attraction_sum_with_moment
        direct = sweeps.sum(attraction(parameters.cutoff, parameters.fade), own=attraction_values, others=weights)
        energies, owned_grad_coordination, forces_and_virials, moments = direct.tensor_split([1, 2, 11], dim=1)
        grad_coordination = halo.extend(owned_grad_coordination[:, 0])[:, None]

        def radius_sums_and(values: Tensor) -> Callable[[Tensor], Tensor]:
            def own(atoms: Tensor) -> Tensor:
                sums = radius_sums(atoms)
                return torch.cat([sums, values[atoms, None].expand(-1, sums.shape[1], -1)], dim=2)

            return own

        last_sum = coordination_force_sum(parameters.coordination_cutoff)
        indirect = sweeps.sum(last_sum, own=radius_sums_and(grad_coordination), others=grad_coordination)
        rows = torch.cat([energies, forces_and_virials + indirect], dim=1)
        if velocities is None:
            return rows

        # An atom's motion reaches the energies in three ways: straight along a pair, into a neighbour's coordination
        # number, and from its own coordination number along a pair. Each hop is counted at the atom where it starts.
        rate_sum = coordination_rate_sum(parameters.coordination_cutoff)
        rates = sweeps.sum(rate_sum, own=radius_sums_and(velocities), others=velocities)
        into_neighbours = sweeps.sum(last_sum, radius_sums_and(torch.zeros_like(grad_coordination)), grad_coordination)
        virials = forces_and_virials[:, 3:] + 2 * into_neighbours[:, 3:]
        fluxes = moments * rates
        for (a, b), virial in zip(VOIGT, virials.unbind(1), strict=True):
            fluxes[:, a] -= virial * velocities[: len(rows), b]
            if a != b:
                fluxes[:, b] -= virial * velocities[: len(rows), a]
        return torch.cat([rows, fluxes], dim=1)
