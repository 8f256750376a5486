"""Several models over one graph, as one term: their mean."""

from collections.abc import Collection, Sequence

import numpy as np

from gpcalc.domain.committee import COLUMNS, ENERGY, FORCE, VIRIAL
from gpcalc.rank.terms import Contribution, Frame, HeldBytes, ModelTerm, common_elements, most_hops


class CommitteeTerm:
    """It follows `Term`. Its contributions also hold what each member gives."""

    def __init__(self, members: Sequence[ModelTerm]) -> None:
        self.members = list(members)
        self.cutoff = max(member.cutoff for member in members)
        self.hops = most_hops(members)
        self.elements: Collection[int] = common_elements(members)
        self.info_keys = tuple(dict.fromkeys(key for member in members for key in member.info_keys))
        self.joining = min(member.joining for member in members)
        self._farthest = [member.cutoff for member in members].index(self.cutoff)

    def evaluate(self, frame: Frame) -> Contribution:
        parts = [member.evaluate(frame) for member in self.members]
        rows = np.empty((len(parts), len(frame.positions), COLUMNS))
        for own_rows, part in zip(rows, parts, strict=True):
            own_rows[:, ENERGY] = part.energies
            own_rows[:, FORCE] = part.forces
            own_rows[:, VIRIAL] = part.virials
        mean = sum(rows[1:], start=rows[0]) / len(rows)
        fluxes = [part.heat_flux for part in parts if part.heat_flux is not None]
        return Contribution(
            energies=mean[:, ENERGY],
            forces=mean[:, FORCE],
            virials=mean[:, VIRIAL],
            edges=parts[self._farthest].edges,
            heat_flux=np.mean(fluxes, axis=0) if fluxes else None,
            members=rows,
        )

    def hessian_products(self, frame: Frame, directions: np.ndarray) -> np.ndarray:
        return np.mean([member.hessian_products(frame, directions) for member in self.members], axis=0)

    def held_bytes(self, fused: bool, bytes_per_real: int) -> HeldBytes:
        """Each member keeps its own plan."""
        held = [member.held_bytes(fused, bytes_per_real) for member in self.members]
        return HeldBytes(*map(sum, zip(*held, strict=True)))
