"""One step's results, gathered from the ranks into ASE's units and the caller's atom order."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import check_apart, list_briefly
from gpcalc.errors import ModelError
from gpcalc.protocol.messages import Stepped

# An atom's dense layers cost about as much as this many edges.
_EDGES_PER_ATOM = 16


@dataclass(frozen=True)
class Evaluation:
    layout: Layout
    parts: list[Stepped]
    volume: float

    def standard_results(self) -> dict[str, Any]:
        energy = math.fsum(part.energy for part in self.parts)
        results = {"energy": energy, "free_energy": energy, "forces": self._gather("forces")}
        if self.volume:
            results["stress"] = sum(part.virial for part in self.parts) / self.volume
        return results

    def per_atom(self, name: str) -> np.ndarray:
        return self._gather("energies") if name == "energies" else self._gather("virials").astype(float) / self.volume

    def _gather(self, name: str) -> np.ndarray:
        return self.layout.to_caller_order([getattr(part, name) for part in self.parts])

    def check(self, model: str) -> None:
        if pair := self.close_pair():
            check_apart(*pair)
        # A gradient that is not finite reaches the virial, so the totals show everything.
        if not all(np.isfinite([part.energy, *part.virial]).all() for part in self.parts):
            bad = ~(np.isfinite(self._gather("energies")) & np.isfinite(self._gather("forces")).all(axis=1))
            atoms = list_briefly(np.flatnonzero(bad))
            raise ModelError(f"{model} gave an energy or force that is not finite, at atom {atoms}")

    def sizes(self) -> tuple[int, int, int]:
        """Atoms, ghosts and edges on all ranks."""
        edges = sum(int(part.edge_counts.sum()) for part in self.parts)
        return len(self.layout.reference.numbers), sum(part.ghosts for part in self.parts), edges

    def costs(self) -> np.ndarray:
        """Each atom's share of the work."""
        return self._gather("edge_counts") + float(_EDGES_PER_ATOM)

    def imbalance(self) -> float:
        loads = [int(part.edge_counts.sum()) + _EDGES_PER_ATOM * len(part.energies) for part in self.parts]
        return max(loads) * len(loads) / sum(loads) if any(loads) else 1.0

    def close_pair(self) -> tuple[float, int, int] | None:
        return min((part.close_pair for part in self.parts if part.close_pair), default=None)
