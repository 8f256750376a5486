"""What fine-tuning and distillation share as long jobs: their calculator, and their checkpoint's file."""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from gpcalc.calculator import GPCalculator
from gpcalc.errors import InputError
from gpcalc.runtime.files import replacing

State = TypeVar("State")


@contextlib.contextmanager
def calculator_for(model: Any, options: dict[str, Any]) -> Iterator[GPCalculator]:
    """A pool that the user has given stays open."""
    is_given = isinstance(model, GPCalculator)
    if is_given and options:
        raise InputError(f"the model is a calculator, which has its own {next(iter(options))}")
    calc = model if is_given else GPCalculator(model, **options)
    try:
        yield calc
    finally:
        if not is_given:
            calc.close()


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


class CheckpointFormat(NamedTuple):
    """NumPy arrays and a JSON header in an .npz, with no pickle. An `identity` is what must be the same to go on."""

    name: str
    version: int

    def save(self, path: Path, arrays: Mapping[str, Any], identity: dict[str, Any]) -> None:
        """Replace the checkpoint atomically."""
        header = json.dumps({"format": self.name, "version": self.version, "identity": identity})
        with replacing(path) as partial:
            np.savez(partial, **arrays, header=np.frombuffer(header.encode(), np.uint8))

    def load(self, path: Path, identity: dict[str, Any], read: Callable[[dict[str, np.ndarray]], State]) -> State:
        """Return what `read` makes of the arrays.

        Raises:
            InputError: If the file is damaged, or belongs to another fit.
        """
        remedy = "delete it, or pass --overwrite (overwrite=True), to start afresh"
        try:
            with path.open("rb") as file:
                arrays = dict(np.load(file, allow_pickle=False))
            header = json.loads(arrays.pop("header").tobytes())
            if (header["format"], header["version"]) != self:
                raise InputError(f"{path} is {header['format']!r} version {header['version']}: upgrade gpcalc")
            state = read(arrays)
            stored = header["identity"]
        except InputError:
            raise
        except Exception as error:  # damaged bytes can fail in any way
            raise InputError(f"{path} is damaged: {remedy}") from error
        changed = [name for name, value in json.loads(json.dumps(identity)).items() if stored.get(name) != value]
        if changed:
            raise InputError(f"{path} is from a fit that differs in its {changed[0].replace('_', ' ')}: {remedy}")
        return state
