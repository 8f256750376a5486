"""Change the weights so that lone atoms get given energies, and little else changes.

A base model has mostly never seen a lone atom, and misses its energy by some eV. If training had to make up for that,
it would bend the weights on which forces depend. But many weights hardly matter for atoms that have neighbours, and a
few steps of Gauss and Newton's method can close the gap with those.
"""

import math
from collections.abc import Sequence

import numpy as np

from gpcalc.learning.examples import Example, Weights
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import learn

_LEAST_STIFFNESS = 3e-4  # of the mean; with less, weights would move so far that they begin to matter
_LONGEST_STEP = 0.5  # eV
_MOST_STEPS = 30
_CLOSED = 1e-3  # eV


def with_gaps_closed(
    engine: Engine, weights: np.ndarray, lone_atoms: Sequence[Example], stiffness: np.ndarray
) -> np.ndarray | None:
    """Return the changed weights, or None if there are none that give the lone atoms their labels' energies.

    `stiffness` says how much each weight matters: it is the sum of the squared gradients of some batches.
    """
    if not stiffness.any():
        return None
    ease = 1 / (stiffness / stiffness.mean() + _LEAST_STIFFNESS)
    for _ in range(_MOST_STEPS):
        energies, slopes = zip(*(_energy_and_slope(engine, weights, atom) for atom in lone_atoms), strict=True)
        gaps = np.array([atom.labels.energy for atom in lone_atoms]) - energies
        if abs(gaps).max() < _CLOSED:
            return weights
        directions = np.array(slopes) * ease
        effects = np.array([[slope @ direction for direction in directions] for slope in slopes], float)
        if not np.isfinite(effects).all() or np.linalg.matrix_rank(effects) < len(gaps):
            return None  # in most MACE models, a lone atom has no features at all
        amounts = np.linalg.solve(effects, gaps * min(_LONGEST_STEP / abs(gaps).max(), 1))
        weights = weights + amounts.astype(weights.dtype) @ directions
    return None


def _energy_and_slope(engine: Engine, weights: np.ndarray, atom: Example) -> tuple[float, np.ndarray]:
    """With a label far below any energy, the gradient of the loss is that of the energy."""
    example = atom._replace(labels=atom.labels._replace(energy=-math.inf))
    outcome = learn.run(engine, weights, [example], [Weights(energy=1, forces=0, stress=0)])
    assert outcome.gradient is not None
    return outcome.found[0].energy, outcome.gradient
