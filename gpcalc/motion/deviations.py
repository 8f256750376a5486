"""The deviations of a committee's forces at which dynamics must stop for the driver."""

import math
from typing import NamedTuple

# The columns of the row that a run records for each step.
STEP = 0
LARGEST = 1  # eV/Å
COLUMNS = 2


class Threshold(NamedTuple):
    """A step passes it if any atom's deviation is above the limit."""

    limit: float = math.inf  # eV/Å
    first_step: int = 0  # earlier ones do not count

    def is_passed(self, step: int, largest: float) -> bool:
        return largest > self.limit and step >= self.first_step
