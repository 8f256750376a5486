"""The calculator's arguments, checked and reduced to plain values."""

import difflib
import math
import numbers
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpcalc.catalogue.functionals import resolve_dispersion
from gpcalc.errors import InputError

_MAX_SKIN = 10.0  # Å
_MAX_WORKERS = 1024
_GPU = re.compile(r"cuda(:\d+)?")


def did_you_mean(given: object, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(str(given).lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value in choices):
        allowed = " or ".join(map(repr, choices))
        raise InputError(f"{name} must be {allowed}, but is {value!r}.{did_you_mean(value, choices)}")
    return str(value)


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= _MAX_WORKERS:
        raise InputError(f"{name} must be None or a whole number from 1 to {_MAX_WORKERS}, but is {value!r}")
    return int(value)


def _real(name: str, value: Any, least: float, most: float, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be {rule}, but is {value!r}")
    return float(value)


def _dtype(value: Any) -> str:
    try:
        name = np.dtype(value).name if value is not None else None
    except (TypeError, ValueError):
        name = str(value).removeprefix("torch.")
    return _choice("dtype", name, ("float32", "float64"))


def _device(value: Any, workers: int | None) -> tuple[str | tuple[str, ...], int | None]:
    """The device or devices, and the number of ranks, which a list of devices sets."""
    if not isinstance(value, list | tuple):
        name = str(value)
        return name if _GPU.fullmatch(name) else _choice("device", name, ("auto", "cpu", "cuda")), workers
    names = tuple(map(str, value))
    known = all(name == "cpu" or _GPU.fullmatch(name) for name in names)
    if not (names and known) or workers not in (None, len(names)):
        raise InputError(f"a list of devices must have one 'cpu' or 'cuda:N' for each of the workers, but is {value!r}")
    return "cpu" if set(names) == {"cpu"} else names, len(names)


def _dispersion(value: Any) -> str | dict[str, Any] | None:
    if resolve_dispersion(value) is None or isinstance(value, str):
        return value
    return {name: item if name == "functional" else float(item) for name, item in value.items()}


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


@dataclass(frozen=True)
class Settings:
    workers: int | None
    threads: int | None
    device: str | tuple[str, ...]
    dtype: str
    head: str | None
    dispersion: str | dict[str, Any] | None
    partition: str
    skin: float
    kernels: str
    launcher: str
    timeout: float
    tf32: bool
    trust_checkpoint: bool

    @classmethod
    def checked(cls, given: dict[str, Any]) -> "Settings":
        if not isinstance(given["head"], str | None):
            raise InputError(f"head must be None or the name of one of the model's heads, but is {given['head']!r}")
        device, workers = _device(given["device"], _count("workers", given["workers"]))
        return cls(
            workers=workers,
            threads=_count("threads", given["threads"]),
            device=device,
            dtype=_dtype(given["dtype"]),
            head=given["head"],
            dispersion=_dispersion(given["dispersion"]),
            partition=_choice("partition", given["partition"], ("spatial", "index")),
            skin=_real("skin", given["skin"], 0, _MAX_SKIN, f"a distance from 0 to {_MAX_SKIN:g} Å"),
            kernels=_choice("kernels", given["kernels"], ("fused", "plain")),
            launcher=_choice("launcher", given["launcher"], ("local", "ray", "attach")),
            timeout=_real("timeout", given["timeout"], 1, math.inf, "at least 1 (seconds)"),
            tf32=_flag("tf32", given["tf32"]),
            trust_checkpoint=_flag("trust_checkpoint", given["trust_checkpoint"]),
        )
