"""The errors of the model's results against the labels that the frames came with."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

# A label's name is a quantity, perhaps with a word before or after it, as in REF_energy, dft_forces and energy_xtb.
_LABEL = re.compile(
    r"(?:input\d*_)?(?:(?P<before>[a-z0-9]+)_)?(?P<kind>energy|forces?|stress|virials?)(?:_(?P<after>[a-z0-9]+))?",
    re.IGNORECASE,
)
# With one of these words it is something else, as in formation_energy.
_OTHER_QUANTITY = re.compile(r"(?i)adsorption|atomi[sz]ation|binding|cohesive|fermi|formation|kinetic|std|var|weight")
_UNITS = {"energy": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}
_MEV_PER_EV = 1e3


class _Difference(NamedTuple):
    """The model's result less one label of one frame."""

    label: str  # its name in the frame
    quantity: str  # a key of _UNITS
    values: np.ndarray  # flat, in eV/atom, eV/Å or eV/Å³


def _differences(frame: Atoms) -> Iterator[_Difference]:
    """Yield a difference for every entry of a frame that has the name and the size of a label."""
    results = frame.calc.results
    for name, value in (frame.info | frame.arrays).items():
        found = _LABEL.fullmatch(name)
        if not found or any(_OTHER_QUANTITY.fullmatch(word or "") for word in found.group("before", "after")):
            continue
        kind = found["kind"].lower()
        values = _finite_numbers(value)
        if kind == "energy" and values.size == 1:
            yield _Difference(name, "energy", (results["energy"] - values) / len(frame))
        elif kind.startswith("force") and values.size == 3 * len(frame):
            yield _Difference(name, "forces", results["forces"].ravel() - values)
        elif kind.startswith(("stress", "virial")) and values.size in (6, 9) and "stress" in results:
            if values.size == 9:
                values = full_3x3_to_voigt_6_stress(values.reshape(3, 3))
            stress = values if kind == "stress" else -values / frame.cell.volume
            yield _Difference(name, "stress", results["stress"] - stress)


def _finite_numbers(value: Any) -> np.ndarray:
    """Return the value as a flat array, which is empty unless the value consists of finite numbers."""
    try:
        values = np.asarray(value, float).ravel()
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


@dataclass
class _Sums:
    """The differences from one label, summed over the frames that have it."""

    frames: int = 0
    count: int = 0  # of the numbers in each sum
    signed: float = 0.0
    absolute: float = 0.0
    squared: float = 0.0


class Errors:
    """The errors over many frames. Only sums are kept, so the memory does not grow with the frames."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, str], _Sums] = defaultdict(_Sums)  # by label and quantity

    def add(self, frame: Atoms) -> None:
        """Take in a frame whose calculator holds the model's results."""
        for difference in _differences(frame):
            sums = self._sums[difference.label, difference.quantity]
            sums.frames += 1
            sums.count += difference.values.size
            sums.signed += difference.values.sum()
            sums.absolute += abs(difference.values).sum()
            sums.squared += np.square(difference.values).sum()

    def lines(self) -> Iterator[str]:
        """Yield a line for each label, with the mean absolute error and the root-mean-square error."""
        for (label, quantity), sums in self._sums.items():
            mean = sums.signed / sums.count
            mean_square = sums.squared / sums.count
            mae = _MEV_PER_EV * (sums.absolute / sums.count)
            rmse = _MEV_PER_EV * mean_square**0.5
            noun = "frames" if sums.frames > 1 else "frame"
            line = f"Error of the {quantity} against {label}, in {sums.frames:,} {noun}: "
            line += f"MAE {mae:.4g}, RMSE {rmse:.4g} {_UNITS[quantity]}"
            if quantity == "energy" and sums.frames > 1:  # codes differ in their zero of energy
                spread = _MEV_PER_EV * max(mean_square - mean**2, 0) ** 0.5
                line += f"; RMSE {spread:.4g} less the mean offset of {_MEV_PER_EV * mean:.4g}"
            yield line
