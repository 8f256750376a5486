"""Keep the model's results apart from labels, which are the results that a frame already had in its file."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.outputs import all_outputs

from gpcalc.domain import committee

# The calculator's parameters that an output records.
_OF_THE_MODEL = ("model", "model_sha256", "head", "dispersion")
# Readers of the output would take entries with these names for the model's results.
_RESULTS = re.compile(r"(?i)(free_)?energy|energies|forces?|stress(es)?|virials?")


def _is_reserved(name: str) -> bool:
    """Whether an entry of this name would pass for the model's in an output."""
    return name in (*_OF_THE_MODEL, *committee.PROPERTIES, "force_deviation") or bool(_RESULTS.fullmatch(name))


def _is_per_atom(name: str) -> bool:
    """Whether ASE knows this as a result that has a row for each atom."""
    shape = getattr(all_outputs.get(name), "shapespec", ())
    return shape[:1] == ("natoms",)


def set_labels_aside(atoms: Atoms, also: Collection[str] = ()) -> None:
    """Rename whatever could pass for the model's results, and the info in `also`: `energy` becomes `input_energy`."""
    results = getattr(atoms.calc, "results", {})
    atoms.calc = None
    info = {name: value for name, value in results.items() if not _is_per_atom(name)}
    arrays = {name: np.asarray(value) for name, value in results.items() if _is_per_atom(name)}
    for name in list(atoms.info):
        if _is_reserved(name) or name in also:
            info[name] = atoms.info.pop(name)
    for name in list(atoms.arrays):
        if _is_reserved(name):
            arrays[name] = atoms.arrays.pop(name)

    prefix = _free_prefix(info.keys() | arrays.keys(), in_use=atoms.info.keys() | atoms.arrays.keys())
    atoms.info |= {prefix + name: value for name, value in info.items()}
    atoms.arrays |= {prefix + name: value for name, value in arrays.items()}


def _free_prefix(names: Collection[str], in_use: Collection[str]) -> str:
    """Return the first of `input_`, `input2_`, `input3_` and so on with which none of the names is in use."""
    prefix = "input_"
    number = 1
    while any(prefix + name in in_use for name in names):
        number += 1
        prefix = f"input{number}_"
    return prefix


def drop_labels(atoms: Atoms) -> None:
    """Remove whatever could pass for the model's results, from atoms that are about to move far."""
    atoms.calc = None
    atoms.info = {name: value for name, value in atoms.info.items() if not _is_reserved(name)}
    atoms.arrays = {name: value for name, value in atoms.arrays.items() if not _is_reserved(name)}


def labelled(atoms: Atoms) -> Atoms:
    """Return a copy of the atoms that holds their calculator's results, and says which model gave them."""
    atoms.get_potential_energy()  # which computes all the rest too
    return with_results(atoms, atoms.calc.results, atoms.calc.todict())


def with_results(atoms: Atoms, results: Mapping[str, Any], parameters: Mapping[str, Any]) -> Atoms:
    """Do the same with any results, and the parameters of the calculator that gave them."""
    frame = atoms.copy()
    frame.info |= {name: value for name, value in parameters.items() if name in _OF_THE_MODEL}
    if isinstance(frame.info.get("head"), list):
        frame.info["head"] = " + ".join(head or "-" for head in frame.info["head"])
    if "forces_comm" in results:  # no format has a place for these among the results
        frame.info |= {name: results[name] for name in ("energy_comm", "energy_var", "stress_var") if name in results}
        frame.arrays["forces_var"] = results["forces_var"]
        frame.arrays["force_deviation"] = committee.force_deviations(results["forces_comm"])
    frame.calc = SinglePointCalculator(frame, **{name: results.get(name) for name in ("energy", "forces", "stress")})
    return frame
