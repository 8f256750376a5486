"""The loss: a weighted mean of the errors of energies per atom, of force components and of stress components.

Small errors count by their squares, and large ones by their sizes, so that one bad frame cannot lead a step astray.
"""

from collections.abc import Sequence

import numpy as np

from gpcalc.learning.examples import Example, Values, Weights

DEFAULT_WEIGHTS = Weights(energy=0.3, forces=1.0, stress=10.0)  # per eV/atom, eV/Å and eV/Å³
SMALL_ERRORS = Weights(energy=0.01, forces=0.1, stress=0.001)  # in those units: up to here the squares count


def shares_in(batch: Sequence[Example], weights: Weights) -> list[Weights]:
    """Return what each number of each example is multiplied by. The batch's loss is then a plain sum over its parts."""
    force_components = 3 * sum(example.atoms for example in batch)
    stress_components = 6 * sum(example.labels.stress is not None for example in batch)
    means = np.array(weights) / [len(batch), force_components, max(stress_components, 1)]
    return [Weights(*(means * example.weights).tolist()) for example in batch]


def loss_of(found: Values, labels: Values, shares: Weights, atoms: int) -> float:
    """Return one structure's part of the loss."""
    loss = shares.energy * _size((found.energy - labels.energy) / atoms, SMALL_ERRORS.energy)
    loss += shares.forces * _size(found.forces - labels.forces, SMALL_ERRORS.forces)
    if labels.stress is not None:
        loss += shares.stress * _size(found.stress - labels.stress, SMALL_ERRORS.stress)
    return loss


def derivatives_of(found: Values, labels: Values, shares: Weights, atoms: int) -> Values:
    """Return those of `loss_of`. The forces may be those of only some of the structure's atoms."""
    energy = shares.energy / atoms * _slope((found.energy - labels.energy) / atoms, SMALL_ERRORS.energy)
    forces = shares.forces * _slope(found.forces - labels.forces, SMALL_ERRORS.forces)
    if labels.stress is None:
        return Values(float(energy), forces, None)
    return Values(float(energy), forces, shares.stress * _slope(found.stress - labels.stress, SMALL_ERRORS.stress))


def _size(errors: np.ndarray | float, small: float) -> float:
    sizes = np.abs(errors)
    return float(np.where(sizes < small, sizes**2 / (2 * small), sizes - small / 2).sum())


def _slope(errors: np.ndarray | float, small: float) -> np.ndarray:
    return np.clip(np.divide(errors, small), -1, 1)
