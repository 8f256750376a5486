"""One step's results, gathered from the ranks into ASE's units and the caller's atom order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpcalc.domain.committee import Members
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import check_apart, list_briefly
from gpcalc.errors import ModelError
from gpcalc.motion.balance import EDGES_PER_ATOM
from gpcalc.protocol.messages import ClosePair, Stepped


@dataclass(frozen=True)
class Evaluation:
    """The ranks' replies to one step. Their per-atom arrays are joined only when somebody asks for them."""

    layout: Layout
    parts: list[Stepped]  # one for each rank
    volume: float  # Å³; zero if the cell does not span three dimensions

    def standard_results(self) -> dict[str, Any]:
        """Return what every calculation stores: the energy, the forces, and the stress if there is a volume.

        A committee adds its members' results and their variances.
        """
        energy = math.fsum(part.energy for part in self.parts)
        results = {"energy": energy, "free_energy": energy, "forces": self.forces()}
        if self.volume:
            results["stress"] = self.virial() / self.volume
        members = self.members()
        if members is not None:
            results |= members.properties(self.volume)
        return results

    def virial(self) -> np.ndarray:
        """Return [6], in eV."""
        return sum((part.virial for part in self.parts[1:]), self.parts[0].virial)

    def members(self) -> Members | None:
        """Return each member's results for the whole structure, if the model is a committee."""
        shares = [part.members for part in self.parts if part.members is not None]
        if not shares:
            return None
        energies, _, virials = shares[0]
        for share in shares[1:]:
            energies = energies + share.energies
            virials = virials + share.virials
        forces = self.layout.to_caller_order([share.forces for share in shares], axis=1)
        return Members(energies, forces, virials)

    def forces(self) -> np.ndarray:
        """Return [atoms, 3], in eV/Å."""
        return self.layout.to_caller_order([part.forces for part in self.parts])

    def energies(self) -> np.ndarray:
        """Return [atoms], in eV."""
        return self.layout.to_caller_order([part.energies for part in self.parts])

    def stresses(self) -> np.ndarray:
        """Return [atoms, 6], in eV/Å³."""
        virials = self.layout.to_caller_order([part.virials for part in self.parts])
        return virials.astype(float) / self.volume

    def potential_heat_flux(self) -> np.ndarray:
        """Return [3], in eV Å per ASE's unit of time. The step must have had velocities."""
        return sum((part.heat_flux for part in self.parts if part.heat_flux is not None), np.zeros(3))

    def check(self, model_name: str) -> None:
        """Refuse results that mean nothing.

        Raises:
            InputError: If two atoms are at the same point.
            ModelError: If an energy or a force is not finite.
        """
        pair = self.close_pair()
        if pair is not None:
            check_apart(pair.distance, pair.first, pair.second)
        # A gradient that is not finite reaches the virial, so the totals show everything.
        if all(math.isfinite(part.energy) and np.isfinite(part.virial).all() for part in self.parts):
            return
        is_finite = np.isfinite(self.energies()) & np.isfinite(self.forces()).all(axis=1)
        atoms = list_briefly(np.flatnonzero(~is_finite))
        raise ModelError(f"{model_name} gave an energy or force that is not finite, at atom {atoms}")

    def close_pair(self) -> ClosePair | None:
        """Return the closest of the implausible pairs that the ranks found, if they found any."""
        pairs = [part.close_pair for part in self.parts if part.close_pair is not None]
        return min(pairs, default=None)

    def work_per_atom(self) -> np.ndarray:
        """Return [atoms]: the work that each atom caused, counted in edges."""
        edge_counts = self.layout.to_caller_order([part.edge_counts for part in self.parts])
        return edge_counts + float(EDGES_PER_ATOM)

    def imbalance(self) -> float:
        """Return the busiest rank's work over the mean work."""
        loads = [int(part.edge_counts.sum()) + EDGES_PER_ATOM * len(part.energies) for part in self.parts]
        if not any(loads):
            return 1.0
        return max(loads) * len(loads) / sum(loads)
