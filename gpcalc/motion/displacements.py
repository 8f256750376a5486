"""Mean squared displacements, accumulated without a trajectory.

Each atom carries the sum of its moves, less what it has only followed the cell. So neither a barostat nor wrapping into
the cell counts as motion. A copy of those sums is a time origin. Counted in samples:

    the lags          are measured from every origin that is a multiple of
    1, 2, ..., 16     8
    18, 20, ..., 32   16
    36, 40, ..., 64   32, and so on.

Every lag is thus averaged over windows that cover the whole run, and the lags grow with the run. An origin is dropped
after its longest lag, so the number that are kept grows by only one whenever the run doubles in length.

The atoms of each element are split into groups, whose scatter gives an error bar. A group is a run of consecutive
atoms, because atoms of one molecule move together and must not count as independent.
"""

from collections.abc import Callable

import numpy as np

from gpcalc.motion.system import Bodies, System

GROUPS = 16  # for each element
TRAVELLED = "msd_travelled"  # the name of the per-atom sums of the moves

_ORIGIN = "msd_origin_"  # followed by its sample, the name of a copy of those
_LAGS_PER_DOUBLING = 8


def assign_groups(numbers: np.ndarray, free: np.ndarray) -> np.ndarray:
    """Return [atoms]: GROUPS times the element's index, plus the group. Wholly fixed atoms get one group after all."""
    elements = np.unique(numbers)
    can_move = free.any(axis=1)
    groups = np.full(len(numbers), len(elements) * GROUPS, np.int16)
    for index, element in enumerate(elements):
        members = np.flatnonzero((numbers == element) & can_move)
        groups[members] = index * GROUPS + np.arange(len(members)) * GROUPS // max(len(members), 1)
    return groups


def empty_tallies(system: System, bodies: Bodies, spacing: float) -> dict[str, np.ndarray]:
    """Return the tallies before the first sample, given all atoms and the time between two samples."""
    elements = len(system.composition)
    group_sizes = np.bincount(bodies.groups, minlength=elements * GROUPS + 1)[:-1]
    return {
        "msd_numbers": np.array(list(system.composition)),
        "msd_group_sizes": group_sizes.reshape(elements, GROUPS),
        "msd_spacing": np.array(spacing),
        "msd_samples": np.array(0),
        "msd_origin_counts": np.zeros(0, np.int64),  # [lags]
        "msd_squares": np.zeros((0, elements, GROUPS)),  # [lags, elements, groups], Å², summed over atoms and origins
    }


def lag_at(index: int) -> int:
    """Return the lag, in samples, that has this index in the tallies."""
    level = max(index // _LAGS_PER_DOUBLING - 1, 0)
    return (index + 1 - level * _LAGS_PER_DOUBLING) << level


def origin_names(samples: int) -> list[str]:
    """Name the origins that are kept once so many samples have been taken."""
    now = samples - 1
    spacings = [_LAGS_PER_DOUBLING << level for level in range(samples.bit_length())]
    latest_two = {(now // spacing - back) * spacing for spacing in spacings for back in (0, 1)}
    return [f"{_ORIGIN}{origin}" for origin in sorted(latest_two) if origin >= 0]


def sample(
    tallies: dict[str, np.ndarray],
    arrays: dict[str, np.ndarray],
    system: System,
    bodies: Bodies,
    add_up: Callable[[np.ndarray], np.ndarray],
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Take one sample, and return the new tallies and per-atom arrays. `add_up` sums an array over the ranks."""
    now = int(tallies["msd_samples"])
    travelled = arrays[TRAVELLED]
    sizes = tallies["msd_group_sizes"]
    due = _lags_that_end_at(now)
    new_lags = max(max(due, default=-1) + 1 - len(tallies["msd_squares"]), 0)
    squares = np.concatenate([tallies["msd_squares"], np.zeros((new_lags, *sizes.shape))])
    origin_counts = np.concatenate([tallies["msd_origin_counts"], np.zeros(new_lags, np.int64)])

    if due:
        ways = [travelled - arrays[f"{_ORIGIN}{now - lag_at(index)}"] for index in due]
        all_moments = add_up(np.array([_moments(way, bodies, sizes.size) for way in ways]))
        for index, moments in zip(due, all_moments, strict=True):
            # Along an axis on which some atom is fixed, there is a frame of rest, and so no drift.
            drift = moments[-1, :3] / np.where(system.is_pinned, np.inf, system.free_masses)
            about_drift = moments[:-1, 3] - 2 * moments[:-1, :3] @ drift + sizes.ravel() * (drift @ drift)
            squares[index] += np.maximum(about_drift, 0).reshape(sizes.shape)
            origin_counts[index] += 1

    if now % _LAGS_PER_DOUBLING == 0:
        origins = {name: arrays.get(name, travelled) for name in origin_names(now + 1)}  # only the last one is new
        arrays = {name: array for name, array in arrays.items() if not name.startswith(_ORIGIN)} | origins
    changes = {"msd_samples": np.array(now + 1), "msd_squares": squares, "msd_origin_counts": origin_counts}
    return tallies | changes, arrays


def _lags_that_end_at(now: int) -> list[int]:
    """List the indices of the lags that reach from one of their origins to this sample."""
    indices = []
    level = 0
    while now >> level > 0 and now % (1 << level) == 0:
        units = now >> level
        short = (units - 1) % _LAGS_PER_DOUBLING + 1  # from the last origin, in this level's units
        if level == 0:
            indices.append(short - 1)
        if short + _LAGS_PER_DOUBLING <= units:  # from the origin before it
            indices.append((level + 1) * _LAGS_PER_DOUBLING + short - 1)
        level += 1
    return indices


def _moments(ways: np.ndarray, bodies: Bodies, groups: int) -> np.ndarray:
    """Return [groups + 1, 4]: each group's sum of the ways and of their squares, and last the mass-weighted sum."""
    moments = np.zeros((groups + 1, 4))
    for column, values in enumerate([*ways.T, np.einsum("ij,ij->i", ways, ways)]):
        moments[:-1, column] = np.bincount(bodies.groups, weights=values, minlength=groups)[:groups]
    moments[-1, :3] = np.einsum("i,ij->j", bodies.masses, ways)
    return moments
