"""Check the arguments of `train`."""

import math
import numbers
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpcalc.dynamics.arguments import count, positive
from gpcalc.errors import InputError
from gpcalc.learning.examples import Weights

MAKERS_ENDING = ".pth"
_FOREIGN_ENDINGS = (".model", ".nqx", ".pt")  # of formats that gpcalc does not write


@dataclass(frozen=True)
class Recipe:
    """All that decides a fit, beside the model and the data."""

    epochs: int
    batch_size: int
    learning_rate: float
    loss_weights: Weights
    seed: int


def from_one(name: str, value: Any) -> int:
    if count(name, value) == 0:
        raise InputError(f"{name} must be 1 or more")
    return int(value)


def loss_weights(energy: Any, forces: Any, stress: Any) -> Weights:
    given = {"energy_weight": energy, "forces_weight": forces, "stress_weight": stress}
    weights = Weights(*(0.0 if value == 0 else positive(name, value) for name, value in given.items()))
    if not any(weights):
        raise InputError("energy_weight, forces_weight and stress_weight are all zero")
    return weights


def validation_share(value: Any) -> float | None:
    """Return the share of the frames that is held out, or None if the validation frames are given instead."""
    if not isinstance(value, numbers.Real):
        return None
    if isinstance(value, bool) or not (math.isfinite(value) and 0 <= float(value) < 1):
        raise InputError(f"validation must be a share from 0 to below 1, or more frames, but is {value!r}")
    return float(value)


def checked_output(output: Any, may_exist: bool) -> Path:
    """Refuse a file that cannot or may not be written, before any work is done."""
    if not isinstance(output, str | os.PathLike):
        raise InputError(f"output must be the path of the new model, but is {output!r:.80}")
    path = Path(output).expanduser()
    if path.is_dir():
        raise InputError(f"{path} is a directory, and the output is a file")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    if not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: its directory is read-only")
    if path.suffix.lower() in _FOREIGN_ENDINGS:
        raise InputError(
            f"gpcalc writes no {path.suffix} files: let the name end in .safetensors, or for SevenNet .pth"
        )
    if path.exists() and not may_exist:
        raise InputError(f"{path} exists: choose another name, or pass --overwrite (overwrite=True)")
    return path
