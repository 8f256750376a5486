"""A model's errors on a set of frames."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpcalc.errors import warn
from gpcalc.learning.examples import Example, Values, Weights
from gpcalc.learning.loss import loss_of, shares_in

UNITS = {"energy": "meV/atom", "forces": "meV/Å", "stress": "meV/Å³"}
_MEV_PER_EV = 1e3
_CLEAR_CORRELATION = 0.7
_LEAST_SIZES = {"forces": 0.05, "stress": 0.003}  # eV/Å and eV/Å³; below that, levels of theory differ freely
_MOST_FACTOR = 5.0


class Scores(NamedTuple):
    """The loss, and root-mean-square errors in eV/atom, eV/Å and eV/Å³. One that has no labels is NaN."""

    loss: float
    energy: float
    forces: float
    stress: float

    @classmethod
    def of(cls, examples: Sequence[Example], found: Sequence[Values], weights: Weights) -> "Scores":
        parts = zip(examples, found, shares_in(examples, weights), strict=True)
        loss = sum(loss_of(values, example.labels, shares, example.atoms) for example, values, shares in parts)
        errors = [pair[1] - pair[0] for pair in pairs_of(examples, found).values()]
        return cls(loss, *(float(np.sqrt(np.square(own).mean())) if own.size else np.nan for own in errors))

    def in_words(self) -> str:
        errors = {kind: getattr(self, kind) for kind in UNITS}
        return ", ".join(
            f"{kind} {_MEV_PER_EV * error:.4g} {UNITS[kind]}" for kind, error in errors.items() if np.isfinite(error)
        )


def pairs_of(examples: Sequence[Example], found: Sequence[Values]) -> dict[str, np.ndarray]:
    """Return, for each kind of label, [2, numbers]: the labels, and the model's results. Energies are per atom."""
    pairs: dict[str, list[np.ndarray]] = {kind: [np.empty((2, 0))] for kind in UNITS}
    for example, values in zip(examples, found, strict=True):
        for kind, label, value, weight in zip(UNITS, example.labels, values, example.weights, strict=True):
            if label is not None and weight:
                pair = np.reshape([label, value], (2, -1))
                pairs[kind].append(pair / example.atoms if kind == "energy" else pair)
    return {kind: np.concatenate(parts, axis=1) for kind, parts in pairs.items()}


def warn_of_units(examples: Sequence[Example], found: Sequence[Values]) -> None:
    """Labels that follow the untrained model's results, but by a strange factor, have another sign or unit."""
    pairs = pairs_of(examples, found)
    for kind, least in _LEAST_SIZES.items():
        labels, results = pairs[kind]
        if not labels.any() or np.square(results).mean() < least**2:
            continue
        correlation = labels @ results / np.linalg.norm(labels) / np.linalg.norm(results)
        factor = labels @ results / (results @ results)
        if abs(correlation) > _CLEAR_CORRELATION and not 1 / _MOST_FACTOR < factor < _MOST_FACTOR:
            unit = UNITS[kind].removeprefix("m")
            warn(f"the {kind} labels are {factor:.3g} times the model's: are they in {unit}, with ASE's sign?")
