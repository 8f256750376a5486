"""When to split the atoms between the ranks again, and with which weights."""

import numpy as np

from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.pool.evaluation import Evaluation
from gpcalc.protocol.settings import Settings

_TOLERATED_IMBALANCE = 1.03  # as a multiple of what the last weighted partition achieved


class Planner:
    """Chooses each step's layout, which says who owns which atoms. Each calculator has its own.

    Its choices depend only on the structures that it has seen, and never on timing, so the same calls give the same
    bits.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._last: Evaluation | None = None
        self._achieved_imbalance = 1.0  # in the first step of the current layout, if that is weighted

    def __reduce__(self) -> tuple:
        """A copy has seen nothing, like the pool of a calculator's copy."""
        return Planner, (self._settings,)

    @property
    def last_layout(self) -> Layout | None:
        """That of the last step."""
        return None if self._last is None else self._last.layout

    def reusable_layout(self, structure: Structure, cutoff: float) -> Layout | None:
        """Return the last step's layout, if it is still balanced and its neighbour lists hold for `structure`."""
        last = self._last
        if last is None:
            return None
        if last.imbalance() > _TOLERATED_IMBALANCE * self._achieved_imbalance:
            return None
        if not last.layout.holds_for(structure, cutoff, self._settings.skin):
            return None
        return last.layout

    def new_layout(self, structure: Structure, cutoff: float, ranks: int) -> Layout:
        """Split the atoms. If the last step had the same atoms, the work that each caused then is its weight."""
        weights = None
        if self._last is not None and ranks > 1 and self.same_atoms(structure):
            weights = self._last.work_per_atom()
        return Layout.plan(structure, cutoff, ranks, self._settings.partition, weights)

    def same_atoms(self, structure: Structure) -> bool:
        """Say whether the last step had the same elements in the same order."""
        return self._last is not None and np.array_equal(self._last.layout.reference.numbers, structure.numbers)

    def observe(self, evaluation: Evaluation) -> None:
        """Learn from a step that has succeeded."""
        is_new_layout = self._last is None or self._last.layout is not evaluation.layout
        if is_new_layout:
            # A layout made without weights is held to perfect balance, so a poor one is replaced after one step.
            self._achieved_imbalance = evaluation.imbalance() if evaluation.layout.weighted else 1.0
        self._last = evaluation
