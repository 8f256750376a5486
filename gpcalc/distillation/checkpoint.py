"""What a distillation needs to go on after a kill, beside its file of frames."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpcalc.training.job import CheckpointFormat

_FORMAT = CheckpointFormat("gpcalc distillation", version=1)


class State(NamedTuple):
    """The optimiser's means are left out, since it has them again after a hundred steps."""

    cell_size: int  # from which, with the seed, the same cells are cut again
    rounds: int
    place: float = 0.0  # in the timetable
    seconds: float = 0.0  # that have been spent
    frames_bytes: int = 0  # what the file of frames has beyond these is dropped
    student: bytes = b""  # its file, once there is one
    motion: np.ndarray = np.empty((0, 6))  # positions and momenta of the walkers' atoms; NaN until they are warmed up
    errors: np.ndarray = np.empty((0, 2))  # as in `School`


def save(path: Path, state: State, identity: dict[str, Any]) -> None:
    _FORMAT.save(path, state._asdict() | {"student": np.frombuffer(state.student, np.uint8)}, identity)


def load(path: Path, identity: dict[str, Any]) -> State:
    """Raise an `InputError` if the file is damaged, or belongs to another distillation."""

    def read(arrays: dict[str, np.ndarray]) -> State:
        numbers = [arrays[name].item() for name in ("cell_size", "rounds", "place", "seconds", "frames_bytes")]
        return State._make([*numbers, arrays["student"].tobytes(), arrays["motion"], arrays["errors"]])

    return _FORMAT.load(path, identity, read)
