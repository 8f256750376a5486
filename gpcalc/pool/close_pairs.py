"""The warning about atoms that are implausibly close."""

import numpy as np
from ase.data import chemical_symbols

from gpcalc.errors import warn
from gpcalc.pool.evaluation import Evaluation
from gpcalc.protocol.messages import ClosePair


class ClosePairWarner:
    """Gives the warning once, and not on every step of a run."""

    def __init__(self) -> None:
        self._warned_of: np.ndarray | None = None  # the atomic numbers of that structure

    def allow_again(self) -> None:
        """Forget the warning, because the calculator has gone on to other atoms."""
        self._warned_of = None

    def warn_once(self, evaluation: Evaluation) -> None:
        """Warn of the evaluation's closest implausible pair, if it has one and no warning has been given."""
        self.warn_once_of(evaluation.close_pair(), evaluation.layout.reference.numbers)

    def warn_once_of(self, pair: ClosePair | None, numbers: np.ndarray) -> None:
        """Do the same for a pair among atoms with these atomic numbers."""
        if pair is None or (self._warned_of is not None and np.array_equal(numbers, self._warned_of)):
            return
        self._warned_of = numbers
        warn_of(pair, numbers)


def warn_of(pair: ClosePair, numbers: np.ndarray, prefix: str = "") -> None:
    """Warn of a pair among atoms with these atomic numbers."""
    first = f"{pair.first} ({chemical_symbols[numbers[pair.first]]})"
    second = f"{pair.second} ({chemical_symbols[numbers[pair.second]]})"
    warn(
        f"{prefix}atoms {first} and {second} are only {pair.distance:.2f} Å apart. Machine-learned potentials have "
        "unphysical holes at such distances: check the structure, its units and the time step."
    )
