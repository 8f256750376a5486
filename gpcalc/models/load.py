"""Turn what the driver sent into a model, or into a converted file. What differs between families is in their table."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from gpcalc.catalogue.recognise import CONVERTED, recognise
from gpcalc.catalogue.source import ModelSource
from gpcalc.errors import InputError, ModelError, warn
from gpcalc.models.contract import cast, check_contract
from gpcalc.models.families import FAMILIES
from gpcalc.models.io.converted import read_converted, write_converted
from gpcalc.models.reading import ReaderOptions, choose_head, explaining_errors

_MOST_NAMED_PARTS = 5  # in a message about a file's unknown parts


class _Checkpoint(NamedTuple):
    """A file that has been read, but not yet built into a network."""

    family: str  # a key of FAMILIES
    contents: Any
    was_converted: bool


def load_model(source: ModelSource, dtype: torch.dtype, head: str | None = None, trust: bool = False) -> nn.Module:
    """Return the model on the CPU, in `dtype`, with its weights frozen.

    Args:
        source: A checkpoint, or the user's pickled module. A checkpoint's bytes are released once they are read.
        dtype: What the model will compute in.
        head: Which head to keep, if the model has several.
        trust: Whether the file may run code, and may have parts that gpcalc does not know.

    Raises:
        InputError: `head` does not suit the model.
        ModelError: The file cannot be read, or the model breaks the contract.
    """
    with _naming(source):
        if source.is_module:
            choose_head(head, heads=())
            model = pickle.loads(source.content)
        else:
            model = _build(source, ReaderOptions(head=head, dtype=dtype, trust=trust))
    model = cast(check_contract(model).cpu(), dtype)
    return model.eval().requires_grad_(False)


def convert_model(source: ModelSource) -> bytes:
    """Return a checkpoint, with all its heads, as a file in gpcalc's own format."""
    with _naming(source):
        checkpoint = _read(source.content, ReaderOptions())
        if source.entry is None:
            _check_for_unknown_parts(checkpoint, only_warn=False)
        origin = "" if source.entry is None else source.entry.name
        return write_converted(checkpoint.family, checkpoint.contents, origin)


@contextlib.contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    """Put the model's name before the message of an error, since readers do not know it."""
    try:
        yield
    except (InputError, ModelError) as error:
        raise type(error)(f"cannot load {source.name}: {error}") from error


def _read(content: bytes | memoryview, options: ReaderOptions) -> _Checkpoint:
    """Recognise a file, and read it as inert data."""
    key = recognise(content)
    if key == CONVERTED:
        key, contents = read_converted(bytes(content))
        if key not in FAMILIES:
            raise ModelError(f"its family, {key}, is unknown to this gpcalc: upgrade it")
        return _Checkpoint(key, contents, was_converted=True)
    family = FAMILIES[key]
    with explaining_errors(family.title):
        return _Checkpoint(key, family.read_contents(content, options), was_converted=False)


def _build(source: ModelSource, options: ReaderOptions) -> nn.Module:
    """Read a checkpoint, and build its network."""
    checkpoint = _read(source.content, options)
    from_catalogue = source.entry is not None  # this looks at the bytes, so it comes before they are released
    source.release()
    family = FAMILIES[checkpoint.family]
    with explaining_errors(family.title):
        network = family.build_network(checkpoint.contents, options)
    # The catalogue's models need no check: they run in the releases of the makers' code that the readers follow.
    if not from_catalogue:
        # A file that has been converted must always open.
        _check_for_unknown_parts(checkpoint, only_warn=options.trust or checkpoint.was_converted)
    return network


def _check_for_unknown_parts(checkpoint: _Checkpoint, only_warn: bool) -> None:
    """Refuse a file with options or modules that its reader would overlook, or warn of them."""
    family = FAMILIES[checkpoint.family]
    if family.unknown_parts is None:
        return
    with explaining_errors(family.title):
        parts = family.unknown_parts(checkpoint.contents)
    if not parts:
        return
    named = ", ".join(parts[:_MOST_NAMED_PARTS])
    if not only_warn:
        raise ModelError(
            f"it uses {named}, which gpcalc does not know. If that has no part in the energy, "
            "trust_checkpoint=True (--trust-checkpoint) ignores it"
        )
    warn(f"gpcalc does not know {named}, and ignores it: compare a result with the makers' calculator")
