"""The state of a fit between two steps, and its file."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpcalc.learning.optimiser import Optimiser
from gpcalc.training.job import CheckpointFormat
from gpcalc.training.scores import Scores

_FORMAT = CheckpointFormat("gpcalc training", version=1)


class State(NamedTuple):
    """All that a fit needs to go on. None of it is ever changed."""

    optimiser: Optimiser
    shifts: np.ndarray  # [atomic number], eV: added to the reference energies during training
    lone_weight: np.ndarray  # a scalar: that of each isolated atom in the loss, per eV
    best_weights: np.ndarray
    before: np.ndarray  # [2, scores]: the base model's on the frames for training, and on those for validation
    validation: np.ndarray  # [epochs + 1, scores]: before the first epoch, and after each
    batch_losses: np.ndarray  # [steps]

    @property
    def best_epoch(self) -> int:
        return int(np.nanargmin(self.validation[:, Scores._fields.index("loss")]))


def save(path: Path, state: State, identity: dict[str, Any]) -> None:
    """Replace the checkpoint atomically. `identity` is all that must be the same for a fit to go on from it."""
    arrays = state._asdict()
    optimiser = arrays.pop("optimiser")
    _FORMAT.save(path, arrays | optimiser._asdict(), identity)


def load(path: Path, identity: dict[str, Any]) -> State:
    """Return the stored state.

    Raises:
        InputError: If the file is damaged, or belongs to another fit.
    """

    def read(arrays: dict[str, np.ndarray]) -> State:
        optimiser = Optimiser(int(arrays.pop("step")), *(arrays.pop(name) for name in Optimiser._fields[1:]))
        return State(optimiser, **arrays)

    return _FORMAT.load(path, identity, read)
