"""Random motions whose diffusion coefficient is known exactly, and their mean squared displacements by brute force.

Lengths are in Å, and times in samples, which are 1 ps apart. Each function returns positions as [samples, atoms, 3].
"""

import numpy as np
from ase import units
from scipy.signal import lfilter

from gpcalc.dynamics.statistics import MeanSquaredDisplacements


def jitter(rng, samples, atoms, memory):
    """Stationary noise of variance 1, which forgets its past over the time `memory`."""
    kept = np.exp(-1 / memory)
    noise = rng.normal(size=(samples, atoms, 3))
    noise[1:] *= np.sqrt(1 - kept**2)
    return lfilter([1], [1, -kept], noise, axis=0)


def inertial(rng, samples, atoms, coefficient, memory=4.0):
    """Ballistic at first. The sum of the steps' correlations over all lags is 2 D."""
    kept = np.exp(-1 / memory)
    return np.cumsum(jitter(rng, samples, atoms, memory) * np.sqrt(2 * coefficient * (1 - kept) / (1 + kept)), axis=0)


def hopping(rng, samples, atoms, coefficient, hop=3.0, rattle=0.3):
    """Rattling in a cage, with rare hops of one length in any direction: D = rate × hop² / 6."""
    directions = rng.normal(size=(samples, atoms, 3))
    directions /= np.linalg.norm(directions, axis=2, keepdims=True)
    hops = rng.random((samples, atoms, 1)) < 6 * coefficient / hop**2
    return np.cumsum(hop * hops * directions, axis=0) + rattle * jitter(rng, samples, atoms, memory=2)


def slowing(rng, samples, atoms, coefficient):
    """Faster at short lags than at long ones, as in a liquid near its glass transition."""
    steps = rng.normal(size=(samples, atoms, 3)) * np.sqrt(2 * coefficient)
    return np.cumsum(steps, axis=0) + np.sqrt(6 * coefficient) * jitter(rng, samples, atoms, memory=10)


def molecules(rng, samples, atoms, coefficient):
    """Each three consecutive atoms move together."""
    centres = inertial(rng, samples, atoms // 3, coefficient)
    return np.repeat(centres, 3, axis=1) + 0.3 * jitter(rng, samples, atoms, memory=2)


def msd_of(positions):
    """With the lags, the origins and the groups that `Dynamics` uses."""
    samples, atoms, _ = positions.shape
    spacings = dict.fromkeys(range(1, 17), 8)
    spacings |= {n << level: 8 << level for level in range(1, 20) for n in range(9, 17)}
    spacings = {lag: spacing for lag, spacing in spacings.items() if lag < samples}
    squares = [np.zeros((samples, atoms))]
    for lag, spacing in spacings.items():
        squares.append(((positions[lag::spacing] - positions[:-lag:spacing]) ** 2).sum(axis=2))
    by_atom = np.array([square.mean(axis=0) for square in squares]).T
    groups = np.array_split(by_atom, min(atoms, 16))
    return MeanSquaredDisplacements(
        times=np.array([0, *spacings]) * 1000 * units.fs,
        by_element={"Ar": by_atom.mean(axis=0)},
        by_group={"Ar": np.array([group.mean(axis=0) for group in groups])},
        group_sizes={"Ar": np.array([len(group) for group in groups])},
        origin_counts=np.array([len(square) for square in squares]),
    )
