"""Check the arguments of `Dynamics`, and fill in their defaults."""

import math
import numbers
import os
import secrets
from pathlib import Path
from typing import Any

import numpy as np

from gpcalc.errors import InputError
from gpcalc.motion.recipe import Recipe

_ENSEMBLES = ("nve", "nvt", "npt")
_THERMOSTATS = ("langevin", "bussi", "nose-hoover")
_USUAL_RDF_CUTOFF = 8.0  # Å
_LONGEST_RDF_CUTOFF = 30.0  # Å; in water an atom then has 11,000 neighbours


def checked_recipe(
    *,
    timestep: Any,
    ensemble: Any,
    temperatures: Any,
    pressures: Any,
    thermostat: Any,
    damping: Any,
    anisotropic: Any,
    seed: Any,
    ramp_steps: Any,
    msd_interval: Any,
    rdf_interval: Any,
    rdf_cutoff: Any,
    heat_flux_interval: Any,
) -> Recipe:
    """Return the recipe that the arguments describe, or raise an `InputError` that names the bad one."""
    _check_choice("ensemble", ensemble, _ENSEMBLES)
    if thermostat is not None:
        _check_choice("thermostat", thermostat, _THERMOSTATS)
        if ensemble != "nvt":
            raise InputError(f'thermostat needs ensemble="nvt", not {ensemble!r}')
    elif ensemble == "nvt":
        thermostat = "langevin"
    if not isinstance(anisotropic, bool | np.bool_):
        raise InputError(f"anisotropic must be True or False, but is {anisotropic!r}")
    if ensemble != "npt" and (pressures is not None or anisotropic):
        raise InputError(f'pressure_GPa and anisotropic need ensemble="npt", not {ensemble!r}')
    if ensemble == "npt" and pressures is None:
        pressures = 0.0

    rdf_interval = count("rdf_interval", rdf_interval)
    if rdf_cutoff is not None and not rdf_interval:
        raise InputError("rdf_cutoff needs an rdf_interval above 0")
    rdf_cutoff = _USUAL_RDF_CUTOFF if rdf_cutoff is None else positive("rdf_cutoff", rdf_cutoff)
    if rdf_cutoff > _LONGEST_RDF_CUTOFF:
        raise InputError(f"rdf_cutoff may be at most {_LONGEST_RDF_CUTOFF:g} Å, but is {rdf_cutoff:g}")

    return Recipe(
        timestep=positive("timestep", timestep),
        ensemble=ensemble,
        thermostat=thermostat,
        temperatures=_checked_temperatures(temperatures, ensemble, thermostat),
        pressures=targets("pressure_GPa", pressures),
        damping=positive("damping", damping),
        anisotropic=bool(anisotropic),
        seed=secrets.randbits(32) if seed is None else count("seed", seed),
        ramp_steps=None if ramp_steps is None else count("ramp_steps", ramp_steps),
        msd_interval=count("msd_interval", msd_interval),
        rdf_interval=rdf_interval,
        rdf_cutoff=rdf_cutoff,
        heat_flux_interval=count("heat_flux_interval", heat_flux_interval),
    )


def count(name: str, value: Any) -> int:
    """Return a whole number that is not negative."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number, 0 or more, but is {value!r}")
    return int(value)


def positive(name: str, value: Any) -> float:
    """Return a finite number above zero."""
    if not _is_finite_number(value) or value <= 0:
        raise InputError(f"{name} must be a number above 0, but is {value!r}")
    return float(value)


def frames_file(name: str, value: Any) -> Path:
    """Return the absolute path of a file to which frames will be added."""
    if not isinstance(value, str | os.PathLike):
        raise InputError(f"{name} must be the path of a file, but is {value!r:.80}")
    path = Path(value).expanduser().absolute()
    if path.suffix.lower() not in (".xyz", ".extxyz") or path.is_dir():
        raise InputError(f"{name} is written as extended XYZ, so it must be a .xyz or .extxyz file, not {path}")
    return path


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _check_choice(name: str, value: Any, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, but is {value!r}")


def targets(name: str, given: Any) -> tuple[float, ...]:
    """Turn nothing, a number or a sequence of numbers into a tuple."""
    if given is None:
        return ()
    plain = given.tolist() if isinstance(given, np.ndarray) else given
    values = list(plain) if isinstance(plain, list | tuple | range) else [plain]
    if not values or not all(map(_is_finite_number, values)):
        raise InputError(f"{name} must be a finite number or a sequence of such, but is {given!r}")
    return tuple(map(float, values))


def _checked_temperatures(given: Any, ensemble: str, thermostat: str | None) -> tuple[float, ...]:
    temperatures = targets("temperature_K", given)
    if ensemble == "nve":
        if temperatures:
            raise InputError(
                'ensemble="nve" holds no temperature. To start at one, leave out temperature_K, '
                "and give the atoms velocities with ase.md.velocitydistribution."
            )
        return ()
    if not temperatures:
        raise InputError(f"ensemble={ensemble!r} needs temperature_K")
    if min(temperatures) < 0:
        raise InputError(f"temperature_K must not be negative, but is {given!r}")
    if min(temperatures) == 0 and thermostat != "langevin":
        raise InputError("only the Langevin thermostat can hold 0 K")
    return temperatures
