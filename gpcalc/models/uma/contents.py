"""A fairchem inference checkpoint as plain data, and the check of what its configuration would make fairchem build."""

import io
import re
from typing import Any

import torch

from gpcalc.catalogue.recognise import UMA_CLASS
from gpcalc.errors import ModelError
from gpcalc.models.io.inert import ForeignName, read_records
from gpcalc.models.io.record import Record
from gpcalc.models.reading import ReaderOptions

_FIELDS = ("model_config", "tasks_config", "ema_state_dict")  # what inference uses

# What a pickle may name, beside tensors. OmegaConf's containers carry types and a cache in their metadata.
_ALLOWED_IN_PICKLE = re.compile(
    rf"""{re.escape(UMA_CLASS)}
    | torch\.\w+Storage
    | omegaconf\.(base|dictconfig|listconfig|nodes)\.\w+
    | typing\.Any
    | collections\.defaultdict
    | (builtins|__builtin__)\.(dict|list|int|long|str|unicode|float|bool|object)
    """,
    re.VERBOSE,
)

# Hydra and fairchem's registry import and call whatever these keys of a configuration name: its targets.
_NAMING_KEYS = ("_target_", "model", "module", "head_cls")
_ALLOWED_TARGETS = re.compile(
    r"""hydra
    | escnmd_(moe_)?backbone
    | torch\.(DoubleTensor|FloatTensor|tensor)
    | fairchem\.core\.models\.base\.HydraModel
    | fairchem\.core\.models\.uma\.escn_(md|moe)\.(eSCNMD(Moe)?Backbone|\w+_Head|DatasetSpecific\w+Wrapper)
    | fairchem\.core\.units\.mlip_unit\.mlip_unit\.Task
    | fairchem\.core\.modules\.loss\.\w+Loss
    | fairchem\.core\.modules\.normalization\.(normalizer\.Normalizer|element_references\.ElementReferences)
    """,
    re.VERBOSE,
)


def uma_contents(content: bytes | memoryview, options: ReaderOptions) -> dict[str, Any]:
    """Return the fields that inference uses. Only a file that the user trusts is unpickled by torch."""
    try:
        if not options.trust:
            return read_records(content, allowed=_ALLOWED_IN_PICKLE, select=_used_fields)
        checkpoint = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        return {name: getattr(checkpoint, name) for name in _FIELDS}
    except ForeignName as error:
        raise _untrusted(str(error)) from None
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(f"it is a truncated or damaged fairchem checkpoint ({error!r:.200})") from error


def check_targets(config: Any) -> None:
    """Refuse a configuration that, at any depth, would make fairchem run anything but its own model classes."""
    if isinstance(config, str):
        if "${" in config:  # OmegaConf would evaluate it
            raise _untrusted(f"the interpolation {config}")
    elif isinstance(config, list | tuple):
        for item in config:
            check_targets(item)
    elif isinstance(config, dict):
        for key in _NAMING_KEYS:
            if key in config and not _is_allowed_target(config[key]):
                raise _untrusted(str(config[key]))
        if config.get("finetune_config") is not None:
            raise _untrusted("another checkpoint, in finetune_config")
        check_targets(list(config.values()))


def _is_allowed_target(target: object) -> bool:
    return isinstance(target, str) and _ALLOWED_TARGETS.fullmatch(target) is not None


def _untrusted(what: str) -> ModelError:
    return ModelError(
        f"it asks for {what}, which is not one of fairchem's UMA or eSEN model classes. "
        "If you trust the file to run any code, pass trust_checkpoint=True"
    )


def _used_fields(checkpoint: Record) -> dict[str, Any]:
    return {name: _without_records(checkpoint.state[name]) for name in _FIELDS}


def _without_records(value: Any) -> Any:
    """Turn the records of OmegaConf's containers into dicts and lists, and those of its leaves into their values."""
    if isinstance(value, Record):
        field = "_content" if value.kind.endswith("Config") else "_val"
        return _without_records(value.state[field])
    if isinstance(value, dict):
        return {key: _without_records(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_records(item) for item in value]
    return value
