"""Read and describe a converted model without torch.

A converted model is a safetensors file:

    | header's length | header                                       | the tensors' bytes |
    | 8 bytes         | JSON, with gpcalc's fields in "__metadata__" |                    |

The length is a little-endian integer. `gpcalc.models.io.converted` writes the file, and describes its contents.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from gpcalc.catalogue.record import Record, record_class
from gpcalc.errors import ModelError

FORMAT = "gpcalc model"
VERSION = 1
DISTILLATION = "distillation"
# Further metadata of a fine-tuned or a distilled model.
DETAILS = ("base_model", "base_sha256", "licence", "head", "training", DISTILLATION)
DAMAGED_SAFETENSORS = "it is a truncated or damaged safetensors file"

_HEADER_START = 8  # bytes
_DTYPES = {  # by their names in a safetensors file
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "BOOL": "bool",
    "U8": "uint8",
}


def is_safetensors(content: bytes | memoryview) -> bool:
    """Say whether the file starts with a length below 4 GB and then a JSON object, since it has no magic number."""
    length_is_small = content[4:_HEADER_START] == bytes(4)
    return length_is_small and content[_HEADER_START : _HEADER_START + 2] == b'{"'


def converted_header(content: bytes | memoryview) -> dict[str, str]:
    """Return the metadata of a safetensors file. It is empty for a damaged one, and for any other file."""
    if not is_safetensors(content):
        return {}
    try:
        header, _ = _whole_header(content)
        return dict(header["__metadata__"])
    except (KeyError, TypeError, ValueError):
        return {}


def _whole_header(content: bytes | memoryview) -> tuple[dict[str, Any], int]:
    """Return it with the place where the tensors' bytes begin."""
    end = _HEADER_START + int.from_bytes(content[:_HEADER_START], "little")
    return json.loads(bytes(content[_HEADER_START:end])), end


def check_converted(content: bytes | memoryview) -> None:
    """Refuse a safetensors file that is not a converted model in the version of the format that this gpcalc reads."""
    header = converted_header(content)
    if header.get("format") != FORMAT:
        raise ModelError("it is a safetensors file that `gpcalc models convert` did not write, or it is truncated")
    if header.get("version") != str(VERSION):
        raise ModelError(f"its format has version {header.get('version')}, and this gpcalc reads {VERSION}: upgrade it")


def contents_in_place(content: bytes | memoryview) -> Any:
    """Return a converted model's contents, with views of the file as its tensors. The library would copy them all."""
    try:
        header, start = _whole_header(content)
        tree = json.loads(header.pop("__metadata__")["contents"])
        arrays = {}
        for name, entry in header.items():
            first, last = entry["data_offsets"]
            flat = array_from(memoryview(content)[start + first : start + last], _DTYPES[entry["dtype"]])
            arrays[name] = flat.reshape(entry["shape"])
        return decode_contents(tree, arrays)
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(DAMAGED_SAFETENSORS) from error


def array_from(content: bytes | memoryview, dtype: str) -> np.ndarray:
    """Return a flat view of the bytes. NumPy has no bfloat16, so that becomes a copy in float32."""
    if dtype == "bfloat16":
        return (np.frombuffer(content, np.uint16).astype(np.uint32) << 16).view(np.float32)
    return np.frombuffer(content, dtype)


def decode_contents(node: Any, tensors: Mapping[str, Any]) -> Any:
    """Return the value that a JSON tree stands for."""
    if isinstance(node, list):
        return [decode_contents(item, tensors) for item in node]
    if not isinstance(node, dict):
        return node
    [(kind, body)] = node.items()
    match kind:
        case "tuple":
            return tuple(decode_contents(body, tensors))
        case "dict":
            return dict(decode_contents(body, tensors))
        case "tensor":
            return tensors[body]
        case "bytes":
            return np.asarray(tensors[body]).tobytes()
        case "record":
            origin, arguments, state = decode_contents(body, tensors)
            record = record_class(origin)(*arguments)
            record.state = state
            return record
        case "name":
            return record_class(body)
    raise ValueError(f"{kind!r} is no kind of value")


def metadata_of(family: str, tree: Any, origin: str, details: Mapping[str, str] | None) -> dict[str, str]:
    """Return a file's metadata. `origin` is the model's name in the catalogue, or empty."""
    contents = json.dumps(tree, separators=(",", ":"))
    own = {"format": FORMAT, "version": str(VERSION), "family": family, "origin": origin, "contents": contents}
    return own | dict(details or {})


def encode_contents(contents: Any, tensor_type: type) -> tuple[Any, dict[str, Any]]:
    """Return the JSON tree, and what it refers to by name: values of `tensor_type`, and bytes as NumPy's arrays."""
    stored: dict[str, Any] = {}

    def store(values: Any) -> str:
        name = str(len(stored))
        stored[name] = values
        return name

    def encode(value: Any) -> Any:
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list():
                return [encode(item) for item in value]
            case tuple():
                return {"tuple": encode(list(value))}
            case dict():
                return {"dict": [[encode(key), encode(item)] for key, item in value.items()]}
            case _ if isinstance(value, tensor_type):
                return {"tensor": store(value)}
            case np.generic() | np.ndarray():
                return encode(value.tolist())
            case bytes():
                return {"bytes": store(np.frombuffer(value, np.uint8).copy())}
            case Record():
                return {"record": encode([value.origin, list(value.arguments), value.state])}
            case type() if issubclass(value, Record):
                return {"name": value.origin}
        return {"name": str(value)}  # such as the device that the model was trained on

    return encode(contents), stored
