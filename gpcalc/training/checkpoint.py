"""The state of a fit between two steps, and its file: NumPy arrays and a JSON header in an .npz, with no pickle."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpcalc.errors import InputError
from gpcalc.learning.optimiser import Optimiser
from gpcalc.runtime.files import replacing
from gpcalc.training.scores import Scores

_FORMAT = "gpcalc training"
_VERSION = 1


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
    header = json.dumps({"format": _FORMAT, "version": _VERSION, "identity": identity})
    arrays = state._asdict()
    arrays |= arrays.pop("optimiser")._asdict() | {"header": np.frombuffer(header.encode(), np.uint8)}
    with replacing(path) as partial:
        np.savez(partial, **arrays)


def load(path: Path, identity: dict[str, Any]) -> State:
    """Return the stored state.

    Raises:
        InputError: If the file is damaged, or belongs to another fit.
    """
    remedy = "delete it, or pass --overwrite (overwrite=True), to start afresh"
    try:
        with path.open("rb") as file:
            arrays = dict(np.load(file, allow_pickle=False))
        header = json.loads(arrays.pop("header").tobytes())
        if (header["format"], header["version"]) != (_FORMAT, _VERSION):
            raise InputError(f"{path} is {header['format']!r} version {header['version']}: upgrade gpcalc")
        optimiser = Optimiser(int(arrays.pop("step")), *(arrays.pop(name) for name in Optimiser._fields[1:]))
        state = State(optimiser, **arrays)
        stored = header["identity"]
    except InputError:
        raise
    except Exception as error:  # damaged bytes can fail in any way
        raise InputError(f"{path} is damaged: {remedy}") from error
    changed = [name for name, value in json.loads(json.dumps(identity)).items() if stored.get(name) != value]
    if changed:
        raise InputError(f"{path} is from a fit that differs in its {changed[0].replace('_', ' ')}: {remedy}")
    return state
