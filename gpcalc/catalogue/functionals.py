"""Turn the user's `dispersion` argument into D3(BJ) parameters: a functional's published ones, or explicit ones."""

import difflib
import importlib.util
import math
import numbers
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from ase.units import Bohr

from gpcalc.errors import InputError

_SHORTEST_CUTOFF = 2.0  # Å
_LONGEST_CUTOFF = 60.0  # Å
_REQUIRED = ("s8", "a1", "a2")


@dataclass(frozen=True)
class Dispersion:
    """The parameters of Grimme's D3 correction with Becke-Johnson damping, under their published names."""

    s8: float  # scales the 1/r⁸ term
    a1: float  # a pair's damping radius is a1 √(C8 / C6) + a2
    a2: float  # Bohr, as published
    s6: float = 1.0  # scales the 1/r⁶ term
    cutoff: float = 40 * Bohr  # Å
    fade: float = 2.0  # Å; a pair's energy fades to zero over this distance, up to the cutoff
    # This is as long as the cutoff because the counting function's tail, from 10 Å on, moves graphite's stress by
    # 0.05 GPa.
    coordination_cutoff: float = 40 * Bohr  # Å


def resolve_dispersion(given: Any) -> Dispersion | None:
    """Return the parameters for None, a functional's name, or a dict.

    A dict holds fields of `Dispersion`. It may also hold "functional", whose parameters fill in those that it lacks.

    Raises:
        InputError: The functional is unknown, or a parameter is unknown, missing or out of range.
    """
    if given is None:
        return None
    if isinstance(given, str):
        values = {"functional": given}
    elif isinstance(given, Mapping):
        values = dict(given)
    else:
        raise InputError(f"dispersion must be None, a functional's name such as 'pbe', or a dict, but is {given!r}")
    parameters: dict[str, Any] = {}
    if "functional" in values:
        parameters.update(_parameters_of(values.pop("functional")))
    parameters.update(values)

    _check_entries(parameters)
    dispersion = Dispersion(**{name: float(value) for name, value in parameters.items()})
    for name in ("cutoff", "coordination_cutoff"):
        if not _SHORTEST_CUTOFF <= getattr(dispersion, name) <= _LONGEST_CUTOFF:
            raise InputError(
                f"dispersion's {name} must be from {_SHORTEST_CUTOFF:g} to {_LONGEST_CUTOFF:g} Å, "
                f"but is {parameters[name]!r}"
            )
    if not 0 <= dispersion.fade <= dispersion.cutoff:
        raise InputError(
            f"dispersion's fade must be from 0 to its cutoff, {dispersion.cutoff:g} Å, but is {dispersion.fade:g}"
        )
    return dispersion


def _check_entries(parameters: dict[str, Any]) -> None:
    """Refuse an entry that is unknown or no finite number, and the lack of one that has no default."""
    known = [field.name for field in fields(Dispersion)]
    for name, value in parameters.items():
        if name not in known:
            raise InputError(f"dispersion has no entry {name!r}; its entries are functional, {', '.join(known)}")
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
            raise InputError(f"dispersion's {name} must be a finite number, but is {value!r}")
    missing = [name for name in _REQUIRED if name not in parameters]
    if missing:
        raise InputError(f"dispersion needs a functional, or else {' and '.join(missing)}")


def _parameters_of(functional: object) -> dict[str, float]:
    """Return a functional's published parameters."""
    name = _normalised(str(functional))
    if not isinstance(functional, str) or name not in _published():
        nearest = ", ".join(difflib.get_close_matches(name, _published(), n=3, cutoff=0))
        raise InputError(f"the functional {functional!r} has no published D3(BJ) parameters. Nearest names: {nearest}")
    return _published()[name]


@cache
def _published() -> dict[str, dict[str, float]]:
    """Return every functional's parameters, by its normalised name and by its aliases.

    They come from the files of the package tad-dftd3, which is not imported because it would import torch.
    """
    package = importlib.util.find_spec("tad_dftd3")
    if package is None or package.origin is None:
        raise InputError("dispersion needs the package tad-dftd3, which holds its tables")
    folder = Path(package.origin).with_name("param")
    functionals = tomllib.loads((folder / "parameters.toml").read_text("utf-8"))["parameter"]
    aliases = tomllib.loads((folder / "aliases.toml").read_text("utf-8"))["alias"]

    published = {}
    for name, methods in functionals.items():
        values = methods.get("d3", {}).get("bj")
        if values is not None:
            published[name] = {key: values[key] for key in ("s6", "s8", "a1", "a2") if key in values}
    published |= {alias: published[name] for alias, name in aliases.items() if name in published}
    return {_normalised(name): values for name, values in published.items()}


def _normalised(name: str) -> str:
    """Return a functional's name without the case and hyphens in which its spellings differ."""
    return name.lower().replace("-", "")
