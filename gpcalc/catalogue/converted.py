"""The header of a converted model, which the driver can read without torch.

A converted model is a safetensors file:

    | header's length | header                                       | the tensors' bytes |
    | 8 bytes         | JSON, with gpcalc's fields in "__metadata__" |                    |

The length is a little-endian integer. `gpcalc.models.io.converted` writes the fields and reads the rest.
"""

import json

from gpcalc.errors import ModelError

FORMAT = "gpcalc model"
VERSION = 1

_HEADER_START = 8  # bytes


def is_safetensors(content: bytes | memoryview) -> bool:
    """Say whether the file starts with a length below 4 GB and then a JSON object, since it has no magic number."""
    length_is_small = content[4:_HEADER_START] == bytes(4)
    return length_is_small and content[_HEADER_START : _HEADER_START + 2] == b'{"'


def converted_header(content: bytes | memoryview) -> dict[str, str]:
    """Return the metadata of a safetensors file. It is empty for a damaged one, and for any other file."""
    if not is_safetensors(content):
        return {}
    length = int.from_bytes(content[:_HEADER_START], "little")
    try:
        header = json.loads(bytes(content[_HEADER_START : _HEADER_START + length]))
        return dict(header["__metadata__"])
    except (KeyError, TypeError, ValueError):
        return {}


def check_converted(content: bytes | memoryview) -> None:
    """Refuse a safetensors file that is not a converted model in the version of the format that this gpcalc reads."""
    header = converted_header(content)
    if header.get("format") != FORMAT:
        raise ModelError("it is a safetensors file that `gpcalc models convert` did not write, or it is truncated")
    if header.get("version") != str(VERSION):
        raise ModelError(f"its format has version {header.get('version')}, and this gpcalc reads {VERSION}: upgrade it")
