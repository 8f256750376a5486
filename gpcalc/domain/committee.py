"""What the members of a committee give, and how much they disagree. The names are those of mace-torch."""

from typing import Any, NamedTuple

import numpy as np

PROPERTIES = ("energy_comm", "forces_comm", "stress_comm", "energy_var", "forces_var", "stress_var")

# A member gives one row for each atom. These are its columns.
ENERGY = 0
FORCE = slice(1, 4)
VIRIAL = slice(4, 10)
COLUMNS = 10


class Members(NamedTuple):
    """Each member's results for some atoms, with any dispersion included."""

    energies: np.ndarray  # [members], eV
    forces: np.ndarray  # [members, atoms, 3], eV/Å
    virials: np.ndarray  # [members, 6], eV

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "Members":
        """`rows` is [members, atoms, COLUMNS]."""
        sums = rows.sum(axis=1)
        return cls(sums[:, ENERGY], rows[:, :, FORCE].copy(), sums[:, VIRIAL])

    def properties(self, volume: float) -> dict[str, Any]:
        """Return them by name. A variance is the mean of the squared differences from the mean."""
        found = {
            "energy_comm": self.energies,
            "energy_var": float(_variance(self.energies)),
            "forces_comm": self.forces,
            "forces_var": _variance(self.forces),
        }
        if volume:
            stresses = self.virials / volume
            found |= {"stress_comm": stresses, "stress_var": _variance(stresses)}
        return found


def _variance(values: np.ndarray) -> np.ndarray:
    """Over the first axis. For few atoms, `np.var` would take twice as long."""
    differences = values - values.sum(axis=0) / len(values)
    return np.square(differences).sum(axis=0) / len(values)


def force_deviations(forces: np.ndarray) -> np.ndarray:
    """From [members, atoms, 3] to [atoms]: the root mean square distance of the members' forces from their mean."""
    return np.sqrt(_variance(forces).sum(axis=1))
