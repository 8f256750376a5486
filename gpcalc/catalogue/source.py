"""The `model` argument, pinned to bytes: a replaced rank gets the weights that its pool started with."""

import difflib
import hashlib
import os
import pickle
import sys
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import SupportsIndex

from gpcalc.catalogue.converted import converted_header
from gpcalc.catalogue.entries import ENTRIES, Entry, find_entry
from gpcalc.catalogue.fetch import fetch
from gpcalc.catalogue.recognise import recognise
from gpcalc.errors import InputError, ModelError, warn


@dataclass(frozen=True)
class ModelSource:
    name: str
    content: bytes | memoryview = field(repr=False)  # on a rank, a view of the message
    is_module: bool = False  # a pickle that this driver made; otherwise a checkpoint, which is not trusted

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def entry(self) -> Entry | None:
        """Of the name that it was fetched by, or converted from."""
        return None if self.is_module else find_entry(converted_header(self.content).get("origin", self.name))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """A checkpoint may be gigabytes, so the messages to all ranks share one buffer."""
        content = pickle.PickleBuffer(self.content) if int(protocol) >= 5 else bytes(self.content)
        return ModelSource, (self.name, content, self.is_module)

    def release(self) -> None:
        """A rank frees the message as soon as it has read the file, before it builds the model."""
        if isinstance(self.content, memoryview):
            self.content.release()


@cache
def _show_restriction(entry: Entry) -> None:
    """Once in each process."""
    if entry.licence.restriction:
        warn(f"{entry.name} is under {entry.licence.restriction}. Please cite {entry.citation}.")


def resolve_model(model: object) -> ModelSource:
    if isinstance(model, str | os.PathLike):
        entry = find_entry(model) if isinstance(model, str) else None
        by_name = entry and not (model == entry.filename and os.path.exists(model))  # the user's own file comes first
        source = ModelSource(entry.name, fetch(entry)) if entry and by_name else _from_file(Path(model).expanduser())
        if source.entry:
            _show_restriction(source.entry)
        return source
    torch = sys.modules.get("torch")  # a module can exist only if the caller has imported torch
    if torch is not None and isinstance(model, torch.nn.Module):
        import cloudpickle

        try:
            return ModelSource(type(model).__name__, cloudpickle.dumps(model), is_module=True)
        except Exception as error:
            raise ModelError(f"{type(model).__name__} cannot be sent to the ranks: {error}") from error
    raise InputError(f"model must be a name, a path or a torch.nn.Module instance, but is {model!r:.80}")


def nearest_names(text: str) -> str:
    return ", ".join(difflib.get_close_matches(text.lower(), [entry.name for entry in ENTRIES], n=3, cutoff=0))


def _from_file(path: Path) -> ModelSource:
    if not path.exists():
        raise ModelError(
            f"{str(path)!r} is neither a file nor a model's name. Nearest names: {nearest_names(str(path))}"
        )
    if not path.is_file():
        raise ModelError(f"cannot load {path}: it is not a regular file")
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ModelError(f"cannot load {path}: {error.strerror}") from error
    if not content:
        raise ModelError(f"cannot load {path}: it is empty")
    try:
        recognise(content)
    except ModelError as error:
        raise ModelError(f"cannot load {path}: {error}") from error
    return ModelSource(str(path), content)
