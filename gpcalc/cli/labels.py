"""The model's results beside those that a file came with, and the errors of the one against the other."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.outputs import all_outputs
from ase.stress import full_3x3_to_voigt_6_stress

_OF_THE_MODEL = ("model", "model_sha256", "head", "dispersion")
# Readers of the output would take these for the model's.
_RESULTS = re.compile(r"(?i)(free_)?energy|energies|forces?|stress(es)?|virials?")
# As in REF_energy, dft_forces and energy_xtb.
_LABEL = re.compile(r"(?i)(?:input\d*_)?(?:([a-z0-9]+)_)?(energy|forces?|stress|virials?)(?:_([a-z0-9]+))?")
_OTHER_QUANTITY = re.compile(r"(?i)adsorption|atomi[sz]ation|binding|cohesive|fermi|formation|kinetic|std|var|weight")
_UNITS = {"energy": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}


def _is_taken(name: str) -> bool:
    return name in _OF_THE_MODEL or bool(_RESULTS.fullmatch(name))


def set_labels_aside(atoms: Atoms) -> None:
    """Rename whatever could pass for the model's results: `energy` becomes `input_energy`, and so on."""
    results = dict(getattr(atoms.calc, "results", {}))
    atoms.calc = None
    per_atom = {name for name in results if getattr(all_outputs.get(name), "shapespec", ())[:1] == ("natoms",)}
    info = {name: value for name, value in results.items() if name not in per_atom}
    arrays = {name: np.asarray(results[name]) for name in per_atom}
    for source, aside in ((atoms.info, info), (atoms.arrays, arrays)):
        aside |= {name: source.pop(name) for name in list(source) if _is_taken(name)}

    used = atoms.info.keys() | atoms.arrays.keys()
    prefixes = (f"input{number if number > 1 else ''}_" for number in itertools.count(1))
    prefix = next(prefix for prefix in prefixes if not any(prefix + name in used for name in (*info, *arrays)))
    atoms.info |= {prefix + name: value for name, value in info.items()}
    atoms.arrays |= {prefix + name: value for name, value in arrays.items()}


def drop_labels(atoms: Atoms) -> None:
    """For atoms that are about to move far."""
    atoms.calc = None
    atoms.info = {name: value for name, value in atoms.info.items() if not _is_taken(name)}
    atoms.arrays = {name: value for name, value in atoms.arrays.items() if not _is_taken(name)}


def labelled(atoms: Atoms) -> Atoms:
    """A copy with its calculator's results, and the model's name."""
    names = ["energy", "forces", *["stress"] * bool(atoms.cell.volume)]
    results = {name: atoms.calc.get_property(name, atoms) for name in names}
    frame = atoms.copy()
    frame.info |= {name: value for name, value in atoms.calc.todict().items() if name in _OF_THE_MODEL}
    frame.calc = SinglePointCalculator(frame, **results)
    return frame


def _differences(frame: Atoms) -> Iterator[tuple[str, str, np.ndarray]]:
    """Each label's name and quantity, and the model's result less the label."""
    results = frame.calc.results
    for name, value in (frame.info | frame.arrays).items():
        found = _LABEL.fullmatch(name)
        if not found or any(_OTHER_QUANTITY.fullmatch(affix or "") for affix in (found[1], found[3])):
            continue
        kind, values = found[2].lower(), _finite_numbers(value)
        if kind == "energy" and values.size == 1:
            yield name, "energy", (results["energy"] - values) / len(frame)
        elif kind.startswith("force") and values.size == 3 * len(frame):
            yield name, "forces", results["forces"].ravel() - values
        elif kind.startswith(("stress", "virial")) and values.size in (6, 9) and "stress" in results:
            voigt = values if values.size == 6 else full_3x3_to_voigt_6_stress(values.reshape(3, 3))
            yield name, "stress", results["stress"] - (voigt if kind == "stress" else -voigt / frame.cell.volume)


def _finite_numbers(value: Any) -> np.ndarray:
    """Flat, and empty for anything else."""
    try:
        values = np.asarray(value, float).ravel()
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


class Errors:
    """Sums over frames, so its memory does not grow with them."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], np.ndarray] = defaultdict(lambda: np.zeros(5))

    def add(self, frame: Atoms) -> None:
        for name, quantity, errors in _differences(frame):
            self._sums[name, quantity] += 1, errors.size, errors.sum(), abs(errors).sum(), np.square(errors).sum()

    def lines(self) -> Iterator[str]:
        for (name, quantity), (frames, count, *totals) in self._sums.items():
            mean, absolute, square = (total / count for total in totals)
            line = f"Error of the {quantity} against {name}, in {frames:,.0f} frame{'s' * int(frames > 1)}: "
            line += f"MAE {1e3 * absolute:.4g}, RMSE {1e3 * square**0.5:.4g} {_UNITS[quantity]}"
            if quantity == "energy" and frames > 1:  # codes differ in their zero of energy
                line += f"; RMSE {1e3 * max(square - mean**2, 0) ** 0.5:.4g} less the mean offset of {1e3 * mean:.4g}"
            yield line
