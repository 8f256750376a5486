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

import safetensors.torch
import torch
from torch import Tensor

from gpcalc.catalogue.converted import (
    DAMAGED_SAFETENSORS,
    converted_header,
    decode_contents,
    encode_contents,
    metadata_of,
)
from gpcalc.errors import ModelError


def write_converted(family: str, contents: Any, origin: str, details: Mapping[str, str] | None = None) -> bytes:
    """Return the file. `origin` is the model's name in the catalogue, or empty. A fine-tuned one has `details`."""
    tree, stored = encode_contents(contents, Tensor)
    # safetensors refuses views and shared memory.
    tensors = {
        name: torch.as_tensor(values).detach().clone(memory_format=torch.contiguous_format)
        for name, values in stored.items()
    }
    return safetensors.torch.save(tensors, metadata_of(family, tree, origin, details))


def read_converted(content: bytes) -> tuple[str, Any]:
    """Return the key of the model's family, and its contents."""
    header = converted_header(content)
    try:
        tensors = safetensors.torch.load(content)
        return header["family"], decode_contents(json.loads(header["contents"]), tensors)
    except Exception as error:  # damaged bytes can fail in any way
        raise ModelError(DAMAGED_SAFETENSORS) from error
