"""Random numbers that are a function of the seed, the step and the atom.

They have no state. So a trajectory does not depend on which rank owns an atom, and a step that is made again after a
failure gets the same noise. The generator is Philox4x32-10 (Salmon, Moraes, Dror and Shaw, SC11). NumPy's own Philox
takes only consecutive counters, and a rank's atoms are not consecutive.
"""

import numpy as np
from scipy.special import ndtri

_ROUNDS = 10
_MULTIPLIERS = (np.uint64(0xD2511F53), np.uint64(0xCD9E8D57))
_KEY_INCREMENTS = (0x9E3779B9, 0xBB67AE85)
_WORD = 2**32
_LOW_HALF = np.uint64(_WORD - 1)
_HALF = np.uint64(32)

_COUNTERS_AT_ONCE = 8192  # enough to hide the cost of NumPy's calls, and few enough for the cache
_STEPS_PER_GLOBAL_BLOCK = 256


def philox(counter: list[np.ndarray], key: tuple[int, int]) -> list[np.ndarray]:
    """Turn four arrays of 32-bit words into four arrays of random ones. All are held as uint64."""
    first, second, third, fourth = counter
    for index in range(_ROUNDS):
        first_key = np.uint64((key[0] + index * _KEY_INCREMENTS[0]) % _WORD)
        second_key = np.uint64((key[1] + index * _KEY_INCREMENTS[1]) % _WORD)
        from_first = first * _MULTIPLIERS[0]
        from_third = third * _MULTIPLIERS[1]
        first = (from_third >> _HALF) ^ second ^ first_key
        second = from_third & _LOW_HALF
        third = (from_first >> _HALF) ^ fourth ^ second_key
        fourth = from_first & _LOW_HALF
    return [first, second, third, fourth]


class AtomNoise:
    """Three standard normal numbers for each of some atoms at each step. Few atoms draw for many steps at once."""

    def __init__(self, seed: int, ids: np.ndarray) -> None:
        first_key, second_key = np.random.SeedSequence(seed).generate_state(2).tolist()
        self._key = (first_key, second_key)
        self._ids = ids.astype(np.uint64)
        self._steps_at_once = max(_COUNTERS_AT_ONCE // max(len(ids), 1), 1)
        self._first_step = 0
        self._block = np.empty((0, len(ids), 3))  # [steps, atoms, 3], from the first step on

    def at(self, step: int) -> np.ndarray:
        """Return [atoms, 3], which must not be changed."""
        if not 0 <= step - self._first_step < len(self._block):
            self._first_step = step
            self._block = self._draw(np.arange(step, step + self._steps_at_once, dtype=np.uint64))
        return self._block[step - self._first_step]

    def _draw(self, steps: np.ndarray) -> np.ndarray:
        all_ids = np.tile(self._ids, len(steps))
        all_steps = np.repeat(steps, len(self._ids))
        normals = np.empty((len(all_ids), 3))
        for start in range(0, len(all_ids), _COUNTERS_AT_ONCE):
            rows = slice(start, start + _COUNTERS_AT_ONCE)
            ids = all_ids[rows]
            counter = [ids & _LOW_HALF, ids >> _HALF, all_steps[rows] & _LOW_HALF, all_steps[rows] >> _HALF]
            words = np.stack(philox(counter, self._key)[:3], axis=1)
            normals[rows] = ndtri((words + 0.5) / _WORD)  # the inverse of the normal distribution function
        return normals.reshape(len(steps), len(self._ids), 3)


class GlobalNoise:
    """For each step, one standard normal number and the sum of the squares of `others` more."""

    def __init__(self, seed: int, others: int) -> None:
        self._seed = seed
        self._others = others
        self._block_index = -1
        self._block: list[tuple[float, float]] = []

    def at(self, step: int) -> tuple[float, float]:
        """Return the number and the sum."""
        block_index, place = divmod(step, _STEPS_PER_GLOBAL_BLOCK)
        if block_index != self._block_index:
            generator = np.random.default_rng(np.random.SeedSequence(self._seed, spawn_key=(block_index,)))
            normals = generator.standard_normal(_STEPS_PER_GLOBAL_BLOCK)
            squares = 2 * generator.standard_gamma(self._others / 2, _STEPS_PER_GLOBAL_BLOCK)
            self._block = list(zip(normals.tolist(), squares.tolist(), strict=True))
            self._block_index = block_index
        return self._block[place]
