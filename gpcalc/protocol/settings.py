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
_MAX_COUNT = 1024  # of workers, and of each one's threads
_GPU_NAME = re.compile(r"cuda(:\d+)?")

Head = str | list[str | None] | None  # a list has one for each member of a committee


class DefaultSkin(float):
    """A skin that the user has not chosen."""


DEFAULT_SKIN = DefaultSkin(0.6)  # Å
STUDENTS_SKIN = 1.5  # Å; a student's step costs no more than a rebuild, so rebuilds must be rare


@dataclass(frozen=True)
class Settings:
    """Every argument of `GPCalculator` but the model. Its docstring says what they mean."""

    workers: int | None
    threads: int | None
    device: str | tuple[str, ...]
    dtype: str
    head: Head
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
        """Make settings from the arguments as the user gave them.

        Raises:
            InputError: If an argument is bad. The text names the argument, the rule and the value.
        """
        workers = _count("workers", given["workers"])
        device: str | tuple[str, ...]
        if isinstance(given["device"], list | tuple):
            device = _device_list(given["device"], workers)
            workers = len(given["device"])
        else:
            device = _device_name(given["device"])
        return cls(
            workers=workers,
            threads=_count("threads", given["threads"]),
            device=device,
            dtype=_dtype(given["dtype"]),
            head=_head(given["head"]),
            dispersion=_dispersion(given["dispersion"]),
            partition=_choice("partition", given["partition"], ("spatial", "index")),
            skin=real("skin", given["skin"], least=0, most=_MAX_SKIN, rule=f"a distance from 0 to {_MAX_SKIN:g} Å"),
            kernels=_choice("kernels", given["kernels"], ("fused", "plain")),
            launcher=_choice("launcher", given["launcher"], ("local", "ray", "attach")),
            timeout=real("timeout", given["timeout"], least=1, most=math.inf, rule="at least 1 (seconds)"),
            tf32=flag("tf32", given["tf32"]),
            trust_checkpoint=flag("trust_checkpoint", given["trust_checkpoint"]),
        )


def did_you_mean(given: object, choices: Collection[str]) -> str:
    """Return a sentence that suggests the closest choice, after a space, or nothing if no choice is close."""
    close = difflib.get_close_matches(str(given).lower(), choices, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def _choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    if not (isinstance(value, str) and value in choices):
        allowed = " or ".join(map(repr, choices))
        raise InputError(f"{name} must be {allowed}, but is {value!r}.{did_you_mean(value, choices)}")
    return str(value)


def _head(value: Any) -> Head:
    heads = list(value) if isinstance(value, list | tuple) else [value]
    if not heads or not all(isinstance(head, str | None) for head in heads):
        raise InputError(
            f"head must be None or the name of one of the model's heads, or a list of such, but is {value!r}"
        )
    return heads[0] if len(heads) == 1 else heads


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not 1 <= int(value) <= _MAX_COUNT:
        raise InputError(f"{name} must be None or a whole number from 1 to {_MAX_COUNT}, but is {value!r}")
    return int(value)


def real(name: str, value: Any, least: float, most: float, rule: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not least <= float(value) <= most:
        raise InputError(f"{name} must be {rule}, but is {value!r}")
    return float(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InputError(f"{name} must be True or False, but is {value!r}")
    return bool(value)


def _dtype(value: Any) -> str:
    """Return the name of a dtype that is given as a string, or as NumPy's or torch's object."""
    try:
        name = None if value is None else np.dtype(value).name  # NumPy would take None for float64
    except (TypeError, ValueError):
        name = str(value).removeprefix("torch.")
    return _choice("dtype", name, ("float32", "float64"))


def _device_name(value: Any) -> str:
    name = str(value)
    if _GPU_NAME.fullmatch(name):
        return name
    return _choice("device", name, ("auto", "cpu", "cuda"))


def _device_list(value: list | tuple, workers: int | None) -> str | tuple[str, ...]:
    """Return one device's name for each rank, or just "cpu" if the list has no GPU."""
    names = tuple(map(str, value))
    all_known = all(name == "cpu" or _GPU_NAME.fullmatch(name) for name in names)
    if not names or not all_known or workers not in (None, len(names)):
        raise InputError(f"a list of devices must have one 'cpu' or 'cuda:N' for each of the workers, but is {value!r}")
    if set(names) == {"cpu"}:
        return "cpu"
    return names


def _dispersion(value: Any) -> str | dict[str, Any] | None:
    """Check the argument, and keep it in the user's own terms, since trajectories record it."""
    if resolve_dispersion(value) is None or isinstance(value, str):
        return value
    return {name: item if name == "functional" else float(item) for name, item in value.items()}
