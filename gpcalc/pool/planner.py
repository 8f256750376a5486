"""When to partition again, and with which weights. It depends only on the calls made, never on timing."""

import numpy as np

from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.pool.evaluation import Evaluation
from gpcalc.protocol.settings import Settings

_TOLERATED_IMBALANCE = 1.03  # over what the last weighted partition achieved


class Planner:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: Evaluation | None = None
        self._achieved_imbalance = 1.0

    def reusable_layout(self, structure: Structure, cutoff: float) -> Layout | None:
        last = self._last
        if last is None or last.imbalance() > _TOLERATED_IMBALANCE * self._achieved_imbalance:
            return None
        return last.layout if last.layout.holds_for(structure, cutoff, self._settings.skin) else None

    def new_layout(self, structure: Structure, cutoff: float, ranks: int) -> Layout:
        """Balanced by the last step's edge counts, if that was a step of the same atoms."""
        weights = None
        if self._last is not None and ranks > 1 and self.same_atoms(structure):
            weights = self._last.costs()
        return Layout.plan(structure, cutoff, ranks, self._settings.partition, weights)

    def same_atoms(self, structure: Structure) -> bool:
        return self._last is not None and np.array_equal(self._last.layout.reference.numbers, structure.numbers)

    def observe(self, evaluation: Evaluation) -> None:
        if self._last is None or self._last.layout is not evaluation.layout:
            self._achieved_imbalance = evaluation.imbalance() if evaluation.layout.weighted else 1.0
        self._last = evaluation
