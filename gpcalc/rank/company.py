"""What the ranks tell each other during dynamics, beside the exchanges of the model. A lone rank tells nobody."""

import numpy as np
import torch

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.subdomain import surroundings
from gpcalc.transport.link import Link


class Company:
    """The ranks, as one of them sees them. Every rank must call the same methods in the same order."""

    def __init__(self, link: Link) -> None:
        self.size = link.size
        self._link = link

    def meet(
        self, added: list[float], largest: list[float], from_first: list[float]
    ) -> tuple[list[float], list[float], list[float]]:
        """Return the ranks' sums of `added`, their maxima of `largest`, and rank 0's `from_first`.

        It is one all-gather. Every rank adds up the same rows in the same order, so all get the same bits.
        """
        if self.size == 1:
            return added, largest, from_first
        rows = self._link.all_gather(torch.from_numpy(np.array(added + largest + from_first))).numpy()
        maxima_start = len(added)
        maxima_end = maxima_start + len(largest)
        sums = rows[:, :maxima_start].sum(axis=0)
        maxima = rows[:, maxima_start:maxima_end].max(axis=0)
        return sums.tolist(), maxima.tolist(), rows[0, maxima_end:].tolist()

    def add_up(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of all ranks' arrays."""
        if self.size == 1:
            return values
        return self._link.sum(torch.from_numpy(values)).numpy()

    def find_sites(self, rows: np.ndarray, lattice: Lattice, reach: float) -> np.ndarray:
        """Return a row for every image of any rank's atom that may be within `reach` Å of an owned one.

        `rows` has one for each owned atom. It starts with the fractional coordinates, and the rest travels along.
        """
        near = surroundings(rows, lattice, reach, self._link.rank, self.size, self._link.all_to_all)
        sites = near.rows[near.site_atoms]
        sites[:, :3] += near.site_shifts
        return sites
