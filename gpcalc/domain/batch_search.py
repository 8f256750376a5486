"""What a back end's neighbour search of a batch must offer."""

from typing import NamedTuple, Protocol

import numpy as np


class Neighbourhoods(NamedTuple):
    """What counting has found for each atom. All are [atoms]."""

    counts: np.ndarray  # of its neighbours within the cutoff
    shortest: np.ndarray  # Å, to the nearest of them
    nearest: np.ndarray  # the atom of which that one is an image


class BatchSearch(Protocol):
    """A search for the pairs within each structure of one batch."""

    def count(self) -> Neighbourhoods:
        """Look at the pairs without keeping them."""

    def list(self, edge_starts: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return a subdomain's `site_atoms`, `site_shifts` and `edge_sites`, for the counted edges."""
