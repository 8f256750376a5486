"""Which rows cross ranks in a halo exchange."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class HaloPlan:
    """What one rank sends and receives when every rank fetches its ghosts' rows from their owners.

    An array with one row per local atom is in this order:

        | interior | other owned atoms | ghosts owned by rank 0 | ghosts owned by rank 1 | ...
        0          interior            owned

    An interior atom is an owned atom whose senders are all owned too, so it can be computed before the ghosts arrive.
    The ghosts of each owner lie together, so what arrives from the other ranks needs no sorting.
    """

    owned: int  # the number of owned atoms
    interior: int  # the number of interior atoms
    send_rows: np.ndarray  # [sum(send_counts)]: the owned rows that rank 0 needs, then those that rank 1 needs, ...
    send_counts: list[int]  # [ranks]: how many rows go to each rank
    receive_counts: list[int]  # [ranks]: how many ghosts each rank owns

    @property
    def ghosts(self) -> int:
        """The number of ghosts."""
        return sum(self.receive_counts)
