"""A rank's record of its last rebuild, and the test of whether the neighbour lists still hold.

The rule is that of `gpcalc.domain.layout`. Dynamics never wraps an atom into the cell, which makes it simpler here.
"""

import numpy as np

from gpcalc.domain.lattice import Lattice, transform
from gpcalc.domain.layout import SURELY_NEAREST, slack_after


class Lists:
    """The owned atoms' positions and the cell at a rebuild.

    A cell that has not changed is the same array, which is all that is compared.
    """

    def __init__(self, positions: np.ndarray, cell: np.ndarray, lattice: Lattice, cutoff: float, skin: float) -> None:
        self.positions = positions
        self.cell = cell
        self.lattice = lattice
        self._cutoff = cutoff
        self._skin = skin
        # The evaluator would take a longer move for a wrap into the cell.
        self._longest_move = SURELY_NEAREST * float(lattice.heights[lattice.pbc].min(initial=np.inf))

    def followed(self, cell: np.ndarray) -> np.ndarray:
        """Return where the atoms would be, had they done nothing but follow the cell."""
        if cell is self.cell:
            return self.positions
        return transform(self.positions, self._deformation(cell))

    def hold(self, farthest: float, cell: np.ndarray) -> bool:
        """Say whether the lists are complete, if no atom is further than `farthest` Å from its `followed` place."""
        if cell is self.cell:
            return 2 * farthest < self._skin and farthest < self._longest_move
        stretches = np.linalg.svd(self._deformation(cell), compute_uv=False)
        slack = slack_after(stretches, self._cutoff, self._skin)
        return self._skin > 0 and 2 * farthest < slack and farthest < self._longest_move * stretches[-1]

    def _deformation(self, cell: np.ndarray) -> np.ndarray:
        """Only a barostat changes the cell, and then all three directions are periodic."""
        return self.lattice.inverse @ (self.lattice.combination @ cell)
