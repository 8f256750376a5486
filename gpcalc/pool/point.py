"""The driver's copy of a whole step of dynamics, from which any pool can go on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gpcalc.domain.layout import Layout
from gpcalc.motion.state import Common
from gpcalc.pool.evaluation import Evaluation
from gpcalc.protocol.messages import Reached

_MOST_PIECES = 500


class PerAtom:
    """An array with a row for each atom. It stays in the ranks' pieces until somebody needs it whole."""

    def __init__(self, pieces: list[np.ndarray], layout: Layout | None = None) -> None:
        """Take each rank's rows under `layout`. With no layout, the only piece is the whole array."""
        self._held = (pieces, layout)  # one attribute, so that Ctrl-C cannot leave half of it changed

    def whole(self) -> np.ndarray:
        """Return the rows in the caller's order. The array is shared, and so cannot be written to."""
        pieces, layout = self._held
        whole = pieces[0] if len(pieces) == 1 or layout is None else layout.to_caller_order(pieces)
        whole.flags.writeable = False
        self._held = ([whole], None)
        return whole

    def pieces(self, layout: Layout) -> list[np.ndarray]:
        """Return each rank's rows."""
        whole = self.whole()
        return [whole.take(ids, axis=0) for ids in layout.owned]


@dataclass(frozen=True, eq=False)
class Point:
    """A recovery point: all that the next steps depend on, down to their last bits."""

    common: Common
    arrays: dict[str, PerAtom]
    layout: Layout | None = None  # says only who owns which atoms; None if they have not been divided yet
    evaluation: Evaluation | None = None  # the step's results, if a request has ended here
    flux_rows: tuple[np.ndarray, ...] = ()  # all samples of the heat flux, in pieces; the ranks do not keep them

    def followed_by(self, reports: Sequence[Reached], evaluation: Evaluation | None = None) -> "Point":
        """Return the point that the ranks have reported next after this one."""
        arrays = {}
        for name in reports[0].arrays:
            pieces = [report.arrays[name] for report in reports]
            changed = [piece for piece in pieces if piece is not None]
            arrays[name] = PerAtom(changed, self.layout) if changed else self.arrays[name]
        assert reports[0].common is not None
        flux_rows = self.flux_rows
        if reports[0].flux_rows is not None:
            flux_rows = (*flux_rows, reports[0].flux_rows)
        if len(flux_rows) > _MOST_PIECES:
            flux_rows = (np.concatenate(flux_rows),)
        return Point(reports[0].common, arrays, self.layout, evaluation, flux_rows)
