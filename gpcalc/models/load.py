"""Turn what the driver sent into a model, recognising a checkpoint's family from its content."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from gpcalc.catalogue.recognise import FOREIGN, recognise
from gpcalc.catalogue.source import ModelSource
from gpcalc.errors import InputError, ModelError, warn
from gpcalc.models.contract import cast, check_contract
from gpcalc.models.conventions import choose_head, reading
from gpcalc.models.io.converted import read_converted, write_converted
from gpcalc.models.io.torch_file import read_torch_file
from gpcalc.models.mace.checkpoint import mace_contents, read_mace
from gpcalc.models.mace.known import unknown_modules
from gpcalc.models.nequix import known as nequix_known
from gpcalc.models.nequix.checkpoint import nequix_contents, read_nequix
from gpcalc.models.sevennet import known as sevennet_known
from gpcalc.models.sevennet.checkpoint import is_sevennet, read_sevennet
from gpcalc.models.uma.checkpoint import read_uma
from gpcalc.models.uma.contents import read_contents

_READERS: dict[str, Callable[[Any, str | None], nn.Module]] = {
    "sevennet": read_sevennet,
    "mace": read_mace,
    "nequix": read_nequix,
}
_UNKNOWN_PARTS: dict[str, Callable[[Any], list[str]]] = {
    "sevennet": sevennet_known.unknown_options,
    "mace": unknown_modules,
    "nequix": nequix_known.unknown_options,
    "uma": lambda _: [],  # fairchem's own layers get every option
}


@contextlib.contextmanager
def _naming(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except (InputError, ModelError) as error:
        raise type(error)(f"cannot load {source.name}: {error}") from error


def load_model(source: ModelSource, dtype: torch.dtype, head: str | None = None, trust: bool = False) -> nn.Module:
    """The model, frozen and in `dtype`."""
    with _naming(source):
        if source.is_module:
            choose_head(head, ())
            model = pickle.loads(source.content)
        else:
            kind, from_catalogue = recognise(source.content), source.entry is not None
            family, contents = _contents(kind, source.content, trust)
            source.release()
            model = read_uma(contents, head, dtype, trust) if family == "uma" else _READERS[family](contents, head)
            if not from_catalogue:  # those run in the releases of the makers' code that the readers follow
                # A file that has been converted must always open.
                _check_for_unknown_parts(family, contents, only_warn=trust or kind == "converted")
    return cast(check_contract(model).cpu(), dtype).eval().requires_grad_(False)


def convert_model(source: ModelSource) -> bytes:
    """With all its heads."""
    with _naming(source):
        family, contents = _contents(recognise(source.content), source.content, trust=False)
        if source.entry is None:
            _check_for_unknown_parts(family, contents, only_warn=False)
        return write_converted(family, contents, origin=source.entry.name if source.entry else "")


def _check_for_unknown_parts(family: str, contents: Any, only_warn: bool) -> None:
    with reading(family):
        unknown = ", ".join(_UNKNOWN_PARTS[family](contents)[:5])
    if unknown and not only_warn:
        raise ModelError(
            f"it uses {unknown}, which gpcalc does not know. If that has no part in the energy, "
            "trust_checkpoint=True (--trust-checkpoint) ignores it"
        )
    if unknown:
        warn(f"gpcalc does not know {unknown}, and ignores it: compare a result with the makers' calculator")


def _contents(kind: str, content: bytes | memoryview, trust: bool) -> tuple[str, Any]:
    """The family, and the file as inert data."""
    if kind == "uma":
        return kind, read_contents(content, trust)
    content = bytes(content)
    if kind == "converted":
        family, contents = read_converted(content)
        if family not in (*_READERS, "uma"):
            raise ModelError(f"its family, {family}, is unknown to this gpcalc: upgrade it")
        return family, contents
    if kind == "nequix":
        return kind, nequix_contents(content)
    if kind == "mace":
        return kind, mace_contents(content)
    checkpoint = read_torch_file(content)
    if not is_sevennet(checkpoint):
        raise ModelError(FOREIGN)
    return kind, {name: checkpoint[name] for name in ("config", "model_state_dict")}
