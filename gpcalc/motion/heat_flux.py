"""The convective part of the heat flux, and the row of numbers that a run records for each sample."""

from collections.abc import Callable

import numpy as np

from gpcalc.domain.structure import cell_volume, list_briefly
from gpcalc.errors import InputError
from gpcalc.motion.system import Bodies, System

# The columns of a row. The currents are, for each element, the sum of its atoms' velocities.
STEP = 0
VOLUME = 1
KINETIC_ENERGY = 2
FLUX = slice(3, 6)
POTENTIAL_FLUX = slice(6, 9)
CURRENTS = slice(9, None)


def checked_velocities(momenta: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return [atoms, 3], or raise an `InputError` that names the atoms which have none."""
    is_usable = np.isfinite(momenta).all(axis=1) & np.isfinite(masses) & (masses > 0)
    if not is_usable.all():
        atoms = list_briefly(np.flatnonzero(~is_usable))
        raise InputError(f"the heat flux needs finite momenta and masses above zero, which atom {atoms} lacks")
    return momenta / masses[:, None]


def convective_flux(energies: np.ndarray, masses: np.ndarray, velocities: np.ndarray) -> np.ndarray:
    """Return Σ (potential + kinetic energy) · velocity."""
    return (energies + _kinetic_energies(masses, velocities)) @ velocities


def _kinetic_energies(masses: np.ndarray, velocities: np.ndarray) -> np.ndarray:
    return masses * np.square(velocities).sum(axis=1) / 2


def empty_tallies(system: System, timestep: float) -> dict[str, np.ndarray]:
    """Return what is needed to understand the rows."""
    return {
        "heat_flux_numbers": np.array(list(system.composition), int),
        "heat_flux_freedom": np.array(system.freedom),
        "heat_flux_timestep": np.array(timestep),
    }


def no_rows(system: System) -> np.ndarray:
    return np.empty((0, CURRENTS.start + 3 * len(system.composition)))


def sample(
    step: int,
    cell: np.ndarray,
    velocities: np.ndarray,
    energies: np.ndarray,
    potential_flux: np.ndarray,
    system: System,
    bodies: Bodies,
    add_up: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the row of all ranks together, from this rank's atoms and its share of the potential part."""
    row = np.zeros(no_rows(system).shape[1])
    row[KINETIC_ENERGY] = _kinetic_energies(bodies.masses, velocities).sum()
    row[FLUX] = potential_flux + convective_flux(energies, bodies.masses, velocities)
    row[POTENTIAL_FLUX] = potential_flux
    row[CURRENTS] = np.ravel([velocities[bodies.numbers == number].sum(axis=0) for number in system.composition])
    row = add_up(row)
    row[STEP] = step
    row[VOLUME] = cell_volume(cell)
    return row
