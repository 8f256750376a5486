"""gpcalc's own model file: safetensors, with a checkpoint's contents as its family's reader takes them, and no pickle.

The contents are a JSON tree in the metadata. None, booleans, numbers, strings and lists stand for themselves. Anything
else is an object with one key, which names its kind:

    {"tuple": [item, ...]}
    {"dict": [[key, value], ...]}           since keys need not be strings
    {"tensor": name}                        the file's tensor of that name
    {"bytes": name}                         likewise, stored as uint8
    {"record": [origin, arguments, state]}  a `Record`
    {"name": text}                          a class or a function, or anything that no reader looks at
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from gpcalc.catalogue.converted import DAMAGED_SAFETENSORS, FORMAT, VERSION, converted_header, decode_contents
from gpcalc.catalogue.record import Record
from gpcalc.errors import ModelError


def write_converted(family: str, contents: Any, origin: str, details: Mapping[str, str] | None = None) -> bytes:
    """Return the file. `origin` is the model's name in the catalogue, or empty. A fine-tuned one has `details`."""
    tensors: dict[str, Tensor] = {}
    tree = _encode(contents, tensors)
    metadata = {
        "format": FORMAT,
        "version": str(VERSION),
        "family": family,
        "origin": origin,
        "contents": json.dumps(tree, separators=(",", ":")),
        **(details or {}),
    }
    return safetensors.torch.save(tensors, metadata)


def read_converted(content: bytes) -> tuple[str, Any]:
    """Return the key of the model's family, and its contents."""
    header = converted_header(content)
    try:
        tensors = safetensors.torch.load(content)
        return header["family"], decode_contents(json.loads(header["contents"]), tensors)
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(DAMAGED_SAFETENSORS) from error


def _encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON tree for `value`, and add the tensors that it refers to to `tensors`."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [_encode(item, tensors) for item in value]
        case tuple():
            return {"tuple": _encode(list(value), tensors)}
        case dict():
            return {"dict": [[_encode(key, tensors), _encode(item, tensors)] for key, item in value.items()]}
        case Tensor():
            return {"tensor": _store(value, tensors)}
        case np.generic() | np.ndarray():
            return _encode(value.tolist(), tensors)
        case bytes():
            as_tensor = torch.from_numpy(np.frombuffer(value, np.uint8).copy())
            return {"bytes": _store(as_tensor, tensors)}
        case Record():
            return {"record": _encode([value.origin, list(value.arguments), value.state], tensors)}
        case type() if issubclass(value, Record):
            return {"name": value.origin}
    return {"name": str(value)}  # such as the device that the model was trained on


def _store(values: Tensor, tensors: dict[str, Tensor]) -> str:
    """Add a copy to `tensors`, since safetensors refuses views and shared memory, and return its name."""
    name = str(len(tensors))
    tensors[name] = values.detach().clone(memory_format=torch.contiguous_format)
    return name
