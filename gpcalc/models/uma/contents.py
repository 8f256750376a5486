"""A fairchem inference checkpoint as plain data, and the check of what its configuration would make fairchem build."""

import io
import re
from typing import Any

import torch

from gpcalc.catalogue.recognise import UMA_CLASS
from gpcalc.errors import ModelError
from gpcalc.models.io.inert import ForeignName, Record, read_records
from gpcalc.models.reading import ReaderOptions

_FIELDS = ("model_config", "tasks_config", "ema_state_dict")
# What a pickle may name, beside tensors. OmegaConf's containers carry types and a cache in their metadata.
_INERT = re.compile(
    rf"{re.escape(UMA_CLASS)}|torch\.\w+Storage|omegaconf\.(base|dictconfig|listconfig|nodes)\.\w+|typing\.Any"
    r"|collections\.defaultdict|(builtins|__builtin__)\.(dict|list|int|long|str|unicode|float|bool|object)"
)
_NAMING_KEYS = ("_target_", "model", "module", "head_cls")
_TARGETS = re.compile(
    r"hydra|escnmd_(moe_)?backbone|torch\.(DoubleTensor|FloatTensor|tensor)|fairchem\.core\.("
    r"models\.base\.HydraModel|models\.uma\.escn_(md|moe)\.(eSCNMD(Moe)?Backbone|\w+_Head|DatasetSpecific\w+Wrapper)"
    r"|units\.mlip_unit\.mlip_unit\.Task|modules\.loss\.\w+Loss"
    r"|modules\.normalization\.(normalizer\.Normalizer|element_references\.ElementReferences))"
)


def _untrusted(what: str) -> ModelError:
    return ModelError(
        f"it asks for {what}, which is not one of fairchem's UMA or eSEN model classes. "
        "If you trust the file to run any code, pass trust_checkpoint=True"
    )


def _plain(value: Any) -> Any:
    """OmegaConf's containers, as inert records, become dicts and lists."""
    if isinstance(value, Record):
        return _plain(value.state["_content" if value.kind.endswith("Config") else "_val"])
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


def uma_contents(content: bytes | memoryview, options: ReaderOptions) -> dict[str, Any]:
    """The fields that inference uses."""
    try:
        if not options.trust:
            return read_records(content, _INERT, lambda record: {name: _plain(record.state[name]) for name in _FIELDS})
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        return {name: getattr(checkpoint, name) for name in _FIELDS}
    except ForeignName as error:
        raise _untrusted(str(error)) from None
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(f"it is a truncated or damaged fairchem checkpoint ({error!r:.200})") from error


def check_targets(config: Any) -> None:
    """Hydra and fairchem's registry import and call whatever these keys name."""
    if isinstance(config, str) and "${" in config:
        raise _untrusted(f"the interpolation {config}")
    if isinstance(config, dict):
        for key in _NAMING_KEYS:
            if key in config and not (isinstance(config[key], str) and _TARGETS.fullmatch(config[key])):
                raise _untrusted(str(config[key]))
        if config.get("finetune_config") is not None:
            raise _untrusted("another checkpoint, in finetune_config")
    for item in config.values() if isinstance(config, dict) else config if isinstance(config, list | tuple) else ():
        check_targets(item)
