"""When dynamics should have the atoms divided again. It is decided from counts, and never from a clock.

Ranks keep their atoms while those wander, so the ranks' loads drift apart, and their regions fray and need more ghosts.
A new partition cures both, but all ranks wait for it. So the time that the old one wastes is added up step by step, and
it is replaced once that waste has reached the price of a new one.
"""

from typing import NamedTuple

# Work is counted in edges. An atom's dense layers, and a ghost's traffic, cost about as much as this many.
EDGES_PER_ATOM = 16
EDGES_PER_GHOST = 8

_TOLERATED = 1.02  # as a multiple of what a new partition achieves; up to here the load only fluctuates

# The price of a partition, in steps. The ranks rebuild and evaluate once more. The driver's part is serial, so measured
# in steps it grows with the number of ranks.
_STEPS_FOR_THE_RANKS = 2.0
_STEPS_FOR_THE_DRIVER_PER_RANK = 0.03


class Balance(NamedTuple):
    """How well the current partition serves."""

    weighted: bool  # whether it was made knowing each atom's work
    achievable: float = 0.0  # the busiest rank's load over the mean work, for a new partition; 0 until it is measured
    waste: float = 0.0  # in steps

    def after_step(self, work: float, ghosts: float, largest_load: float, ranks: int) -> "Balance":
        """Take one evaluation into account.

        Args:
            work: The edges and atoms of all ranks, counted in edges.
            ghosts: The ghosts of all ranks.
            largest_load: The busiest rank's work, with that of its ghosts.
            ranks: The number of ranks.
        """
        slowness = largest_load * ranks / work
        if not self.achievable:
            # A partition made without weights is held to perfect balance, so that a poor one is soon replaced.
            if_balanced = 1 + EDGES_PER_GHOST * ghosts / work
            return Balance(self.weighted, achievable=slowness if self.weighted else if_balanced)
        excess = slowness / self.achievable - _TOLERATED
        if excess <= 0:
            return self
        return Balance(self.weighted, self.achievable, self.waste + excess)

    def is_spent(self, ranks: int) -> bool:
        """Say whether the partition has wasted as much as a new one costs."""
        return self.waste >= _STEPS_FOR_THE_RANKS + _STEPS_FOR_THE_DRIVER_PER_RANK * ranks
