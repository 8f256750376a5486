"""Turn the user's `model` argument into bytes, once, in the driver.

Ranks get those bytes and never a path. So a rank that is replaced gets the weights that its pool started with, even if
the file has changed since, and a rank on another host needs no copy of the file.
"""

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

_FIRST_PROTOCOL_WITH_BUFFERS = 5  # of pickle


@dataclass(frozen=True)
class ModelSource:
    """The bytes that stand for a model."""

    name: str  # for messages: its name in the catalogue, its path, or its module's class
    content: bytes | memoryview = field(repr=False)  # on a rank, a view of the message
    is_module: bool = False  # a pickle that this driver made; otherwise a checkpoint, which is not trusted

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @cached_property
    def entry(self) -> Entry | None:
        """The catalogue's entry for the name that the model was fetched by, or converted from."""
        if self.is_module:
            return None
        return find_entry(converted_header(self.content).get("origin", self.name))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """Pickle without a copy where possible. A checkpoint may be gigabytes, so all ranks' messages share it."""
        if int(protocol) >= _FIRST_PROTOCOL_WITH_BUFFERS:
            return ModelSource, (self.name, pickle.PickleBuffer(self.content), self.is_module)
        return ModelSource, (self.name, bytes(self.content), self.is_module)

    def release(self) -> None:
        """Free the message that holds the bytes. A rank does so once it has read the file, before it builds on it."""
        if isinstance(self.content, memoryview):
            self.content.release()


def resolve_model(model: object) -> ModelSource:
    """Return the bytes for a model's name, the path of a checkpoint, or a torch module. A name may start a download.

    Raises:
        InputError: `model` is none of those.
        ModelError: The model cannot be found, recognised or pickled.
    """
    if isinstance(model, str | os.PathLike):
        source = _from_name_or_path(model)
        if source.entry is not None:
            _show_restriction(source.entry)
        return source
    torch = sys.modules.get("torch")  # a module can exist only if the caller has imported torch
    if torch is not None and isinstance(model, torch.nn.Module):
        return _from_module(model)
    raise InputError(f"model must be a name, a path or a torch.nn.Module instance, but is {model!r:.80}")


def nearest_names(text: str) -> str:
    """Return the three names in the catalogue that are most like `text`, for an error message."""
    names = [entry.name for entry in ENTRIES]
    return ", ".join(difflib.get_close_matches(text.lower(), names, n=3, cutoff=0))


def _from_name_or_path(model: str | os.PathLike) -> ModelSource:
    entry = find_entry(model) if isinstance(model, str) else None
    # Some models go by their file's name too, such as uma-s-1p2.pt. The user's own file of that name comes first.
    if entry is None or (model == entry.filename and os.path.exists(model)):
        return _from_file(Path(model).expanduser())
    return ModelSource(entry.name, fetch(entry))


def _from_file(path: Path) -> ModelSource:
    """Read a checkpoint, and refuse a file that is plainly none before any rank is started."""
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


def _from_module(module: object) -> ModelSource:
    """Pickle the user's module with cloudpickle, which can also send a class that a script or a notebook defines."""
    import cloudpickle

    name = type(module).__name__
    try:
        return ModelSource(name, cloudpickle.dumps(module), is_module=True)
    except Exception as error:
        raise ModelError(f"{name} cannot be sent to the ranks: {error}") from error


@cache
def _show_restriction(entry: Entry) -> None:
    """Warn of a licence that restricts the model's use, once in each process."""
    if entry.licence.restriction:
        warn(f"{entry.name} is under {entry.licence.restriction}. Please cite {entry.citation}.")
