"""Turn what the driver sent into a model, or into a converted file. What differs between families is in their table."""

import pickle

import torch
from torch import nn

from gpcalc.catalogue import isolated_atoms
from gpcalc.catalogue.recognise import CONVERTED, recognise
from gpcalc.catalogue.source import Checkpoint, ModelSource, naming
from gpcalc.errors import ModelError, warn
from gpcalc.models.contract import cast, check_contract
from gpcalc.models.families import FAMILIES
from gpcalc.models.io.converted import read_converted, write_converted
from gpcalc.models.reading import ReaderOptions, choose_head, explaining_errors

_MOST_NAMED_PARTS = 5  # in a message about a file's unknown parts


def load_model(
    source: ModelSource | Checkpoint, dtype: torch.dtype, head: str | None = None, trust: bool = False
) -> nn.Module:
    """Return the model on the CPU, in `dtype`, with its weights frozen.

    Args:
        source: A checkpoint, or the user's pickled module. A checkpoint's bytes are released once they are read.
        dtype: What the model will compute in.
        head: Which head to keep, if the model has several.
        trust: Whether the file may have parts that gpcalc does not know.

    Raises:
        InputError: `head` does not suit the model.
        ModelError: The file cannot be read, or the model breaks the contract.
    """
    options = ReaderOptions(head=head, dtype=dtype)
    with naming(source.name):
        if isinstance(source, Checkpoint):
            model = _build(source, options, trust)
        elif source.is_module:
            choose_head(head, heads=())
            model = pickle.loads(source.content)
        else:
            options = options._replace(head=source.trained_head(head))
            checkpoint = read_checkpoint(source, options)
            source.release()
            model = _build(checkpoint, options, trust)
    model = cast(check_contract(model).cpu(), dtype)
    return model.eval().requires_grad_(False)


def convert_model(source: ModelSource) -> bytes:
    """Return a checkpoint, with all its heads, as a file in gpcalc's own format."""
    with naming(source.name):
        checkpoint = read_checkpoint(source, ReaderOptions())
        if source.entry is None:
            _check_for_unknown_parts(checkpoint, only_warn=False)
        origin = "" if source.entry is None else source.entry.name
        return write_converted(checkpoint.family, checkpoint.contents, origin, source.details)


def read_checkpoint(source: ModelSource, options: ReaderOptions) -> Checkpoint:
    """Recognise a file, and read it as inert data."""
    key = recognise(source.content)
    was_converted = key == CONVERTED
    if was_converted:
        key, contents = read_converted(bytes(source.content))
        if key not in FAMILIES:
            raise ModelError(f"its family, {key}, is unknown to this gpcalc: upgrade it")
    else:
        read_contents = FAMILIES[key].read_contents
        assert read_contents is not None, "such a family has no file type"
        with explaining_errors(FAMILIES[key].title):
            contents = read_contents(source.content, options)
    if source.table is not None:
        contents[isolated_atoms.KEY] = isolated_atoms.parse_table(source.table)
    return Checkpoint(source.name, key, contents, was_converted, is_in_catalogue=source.entry is not None)


def _build(checkpoint: Checkpoint, options: ReaderOptions, trust: bool) -> nn.Module:
    family = FAMILIES[checkpoint.family]
    with explaining_errors(family.title):
        network = family.build_network(checkpoint.contents, options)
    # The catalogue's models need no check: they run in the releases of the makers' code that the readers follow.
    if not checkpoint.is_in_catalogue:
        # A file that has been converted must always open.
        _check_for_unknown_parts(checkpoint, only_warn=trust or checkpoint.was_converted)
    return network


def _check_for_unknown_parts(checkpoint: Checkpoint, only_warn: bool) -> None:
    """Refuse a file with options or modules that its reader would overlook, or warn of them."""
    family = FAMILIES[checkpoint.family]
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
