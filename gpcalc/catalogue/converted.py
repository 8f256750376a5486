"""The header of a converted model, which the driver can read without torch."""

import json

from gpcalc.errors import ModelError

FORMAT, VERSION = "gpcalc model", 1


def is_safetensors(content: bytes | memoryview) -> bool:
    return content[8:10] == b'{"' and content[4:8] == bytes(4)


def converted_header(content: bytes | memoryview) -> dict[str, str]:
    """Its metadata; empty for any other file."""
    if not is_safetensors(content):
        return {}
    try:
        return dict(json.loads(bytes(content[8 : 8 + int.from_bytes(content[:8], "little")]))["__metadata__"])
    except (KeyError, TypeError, ValueError):
        return {}


def check_converted(content: bytes | memoryview) -> None:
    header = converted_header(content)
    if header.get("format") != FORMAT:
        raise ModelError("it is a safetensors file that `gpcalc models convert` did not write, or it is truncated")
    if header.get("version") != str(VERSION):
        raise ModelError(f"its format has version {header.get('version')}, and this gpcalc reads {VERSION}: upgrade it")
