"""What a checkpoint says of the atoms beyond their arrays, and of their model, so that a new run can start from it.

A resume in a script needs none of it, because the script makes the atoms and the calculator again.
"""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio

from gpcalc.errors import InputError

_OF_THE_MODEL = ("model", "model_sha256", "head", "dispersion", "dtype")


def encode_extras(atoms: Atoms) -> str:
    """Return the charge, the spin and the constraints, in ASE's JSON."""
    info = {name: np.asarray(atoms.info[name]).tolist() for name in ("charge", "spin") if name in atoms.info}
    return jsonio.encode({"info": info, "constraints": [_as_data(constraint) for constraint in atoms.constraints]})


def _as_data(constraint: Any) -> dict[str, Any]:
    """Return a constraint as ASE stores it. Of a class that ASE could not make again, only the name is kept."""
    kind = type(constraint)
    stored = constraint.todict() if kind.__module__.startswith("ase.") else None
    return stored or {"name": kind.__name__}


def apply_extras(atoms: Atoms, encoded: str) -> None:
    """Give the atoms the charge, the spin and the constraints that `encode_extras` has returned.

    Raises:
        InputError: A constraint was a script's own.
    """
    extras = jsonio.decode(encoded)
    lost = [item["name"] for item in extras["constraints"] if "kwargs" not in item]
    if lost:
        raise InputError(f"the run has the constraint {lost[0]}, which only the script that began it can make")
    atoms.info = extras["info"]
    atoms.constraints = [dict2constraint(item) for item in extras["constraints"]]


def model_of(parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return those of a calculator's parameters that decide its results, or None if it is not gpcalc's."""
    if "model" not in parameters or "model_sha256" not in parameters:
        return None
    model: dict[str, Any] = {name: parameters.get(name) for name in _OF_THE_MODEL}
    # The next run may start in another directory.
    names = [os.path.abspath(name) if os.path.isfile(name) else name for name in names_in(model["model"])]
    return model | {"model": " + ".join(names)}


def names_in(model: str) -> list[str]:
    """Return the names of a committee's members, or else the model's own."""
    return [model] if os.path.isfile(model) else model.split(" + ")
