"""When a run counts as exploded.

Speed alone says little: an impacting atom may cross an ångström in a step, and a thin gas does so with a long time
step. What marks an explosion is speed that has come from nowhere. So a move is refused outright only if it could carry
an atom past a neighbour unseen, and a shorter one only if the conserved energy has jumped as well.
"""

import math
from collections.abc import Sequence

import numpy as np

ABSURD_MOVE = 5.0  # Å in one step
SUSPECT_MOVE = 1.0  # Å in one step
ON_TOP = 0.01  # Å between two atoms

_JUMP = 10.0  # eV in one step, and
_JUMP_PER_ATOM = 0.01  # eV: the conserved energy has jumped if it has changed by more than both
_ABSURD_STRAIN = 0.1  # in one step
_ABSURD_LENGTH = 1e6  # Å, of a cell
_ABSURD_ENERGY = 1e15  # eV

RUNAWAY_BATH = "the thermostat or the barostat has run away"


class Explosion(Exception):
    """A step has gone wrong. Every rank raises this at the same point, so the ranks are still in step.

    Attributes:
        cause: Completes "At step 12, ...", with `{atoms}` where they are to be named. It is empty on a rank that knows
            only that another has found something.
        atoms: This rank's atoms that are to blame, as indices in the caller's Atoms, the worst first.
    """

    def __init__(self, cause: str, atoms: Sequence[int] = ()) -> None:
        super().__init__(cause, atoms)
        self.cause = cause
        self.atoms = atoms


def check_bath(kinetic: float, variables: list[float]) -> None:
    """Raise an `Explosion` if the kinetic energy that a thermostat aims at, or one of its variables, is absurd."""
    if not (kinetic < _ABSURD_ENERGY and math.isfinite(sum(variables))):
        raise Explosion(RUNAWAY_BATH)


def check_cell(cell: np.ndarray, strain: float) -> None:
    """Raise an `Explosion` if a barostat is about to tear the cell apart or to crush it."""
    if not strain < _ABSURD_STRAIN:
        raise Explosion(f"the cell, and every atom in it, would be strained by over {_ABSURD_STRAIN:.0%} in one step")
    if abs(cell).max() > _ABSURD_LENGTH:
        raise Explosion(f"the cell has run away, and is now over {_ABSURD_LENGTH:,.0f} Å long")


def has_jumped(change: float, atoms: int) -> bool:
    """Say whether the conserved energy cannot have changed by so many eV in a sound step."""
    return not abs(change) < max(_JUMP, _JUMP_PER_ATOM * atoms)


def too_fast(ids: np.ndarray, strides: np.ndarray, largest: float, jump: float | None = None) -> Explosion:
    """Blame the atoms whose next moves, in Å, are near the `largest` on any rank."""
    order = np.argsort(-strides)
    blamed = order[strides[order] >= largest / 2]
    cause = f"{{atoms}} would move by up to {largest:.3g} Å in one step"
    if jump is not None:
        cause += f", and the conserved energy has jumped by {jump:.3g} eV"
    return Explosion(cause, ids[blamed].tolist())


def not_finite(ids: np.ndarray, energies: np.ndarray, forces: np.ndarray) -> Explosion:
    """Blame the atoms whose results are not finite."""
    is_finite = np.isfinite(energies) & np.isfinite(forces).all(axis=1)
    return Explosion("the energies or forces of {atoms} are not finite", ids[~is_finite].tolist())
