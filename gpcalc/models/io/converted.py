"""gpcalc's model file: safetensors, with a checkpoint's contents as its family's reader takes them, and no pickle.

The contents are a JSON tree in the metadata. Whatever JSON cannot hold is an object with one key that names its kind.
"""

import json
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from gpcalc.catalogue.converted import FORMAT, VERSION, converted_header
from gpcalc.errors import ModelError
from gpcalc.models.io.inert import Record, record_class


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}

    def _stored(self, values: Tensor) -> str:
        name = str(len(self.tensors))
        self.tensors[name] = values.detach().clone(memory_format=torch.contiguous_format)
        return name

    def __call__(self, value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [self(item) for item in value]
            case tuple():
                return {"tuple": self(list(value))}
            case dict():
                return {"dict": [[self(key), self(item)] for key, item in value.items()]}
            case Tensor():
                return {"tensor": self._stored(value)}
            case np.generic() | np.ndarray():
                return self(value.tolist())
            case bytes():
                return {"bytes": self._stored(torch.from_numpy(np.frombuffer(value, np.uint8).copy()))}
            case Record():
                return {"record": [value.origin, self(list(value.arguments)), self(value.state)]}
            case type() if issubclass(value, Record):
                return {"name": value.origin}
        return {"name": str(value)}  # such as the device that it was trained on; no reader looks at these


def _decoded(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decoded(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    ((kind, body),) = node.items()
    if kind in ("tensor", "bytes"):
        return tensors[body] if kind == "tensor" else tensors[body].numpy().tobytes()
    if kind == "name":
        return record_class(body)
    parts = _decoded(body, tensors)
    if kind == "record":
        record = record_class(parts[0])(*parts[1])
        record.state = parts[2]
        return record
    return {"tuple": tuple, "dict": dict}[kind](parts)


def write_converted(family: str, contents: Any, origin: str) -> bytes:
    encoder = _Encoder()
    metadata = {"format": FORMAT, "version": str(VERSION), "family": family, "origin": origin}
    metadata["contents"] = json.dumps(encoder(contents), separators=(",", ":"))
    return safetensors.torch.save(encoder.tensors, metadata)


def read_converted(content: bytes) -> tuple[str, Any]:
    """The family, and the contents."""
    header = converted_header(content)
    try:
        return header["family"], _decoded(json.loads(header["contents"]), safetensors.torch.load(content))
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError("it is a truncated or damaged safetensors file") from error
