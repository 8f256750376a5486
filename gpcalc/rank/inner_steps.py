"""The inner model's part in dynamics with multiple time steps, on one rank."""

import math
from typing import Any

import numpy as np

from gpcalc.motion import differences, explosion
from gpcalc.motion.differences import Alarm
from gpcalc.motion.explosion import Explosion
from gpcalc.motion.integrator import Flight, Integrator, State
from gpcalc.motion.lists import Lists
from gpcalc.motion.system import Bodies
from gpcalc.rank.company import Company
from gpcalc.rank.evaluator import Evaluator


class InnerSteps:
    """Every rank must make the same calls in the same order. The caller rebuilds the evaluator's lists.

    Attributes:
        alarm: Which differences end a request. The caller sets it.
        is_alarmed: Whether any rank has had such a difference at the last whole step.
        lengths: [owned], eV/Å: the two models' differences at the last outer evaluation.
        rows: What has been recorded of those, until the caller clears it.
    """

    def __init__(
        self, evaluator: Evaluator, steps: int, integrator: Integrator, bodies: Bodies, company: Company
    ) -> None:
        self._evaluator = evaluator
        self.alarm: Alarm | None = None
        self.is_alarmed = False
        self.lengths = np.empty(0)
        self.rows: list[np.ndarray] = []
        self._steps = steps
        self._integrator = integrator
        self._bodies = bodies
        self._company = company

    def pass_by(self, flight: Flight, lists: Lists, info: dict[str, Any]) -> None:
        """Take a flight from one inner step's positions to the next one's.

        Raises:
            Explosion: If the inner model's forces would throw an atom far away.
        """
        totals = self._evaluator.evaluate(flight.positions, flight.cell, info)
        move = self._integrator.pass_by(flight, totals.forces)
        strides = differences.lengths_of(move)
        from_listed = differences.lengths_of(flight.positions - lists.followed(flight.cell))
        total_momentum, (farthest, stride), cell_floats = self._company.meet(
            added=np.einsum("ij->j", flight.momenta).tolist(),
            largest=[float(from_listed.max(initial=0)), float(strides.max(initial=0))],
            from_first=[] if flight.flow is None else flight.cell.ravel().tolist(),
        )
        if not stride < explosion.ABSURD_MOVE:
            found = explosion.not_finite(self._bodies.ids, totals.energies, totals.forces)
            if math.isfinite(stride):
                found = explosion.too_fast(self._bodies.ids, strides, stride)
            raise Explosion(f"under the inner model, {found.cause}", found.atoms)
        if cell_floats:
            flight.cell = np.reshape(cell_floats, (3, 3))
        flight.farthest = farthest + self._integrator.hold_centre(flight, np.array(total_momentum))

    def forces_at_outer_step(self, flight: Flight, outer_forces: np.ndarray, info: dict[str, Any]) -> np.ndarray:
        """Return those that act for one inner step there. The difference must make up for all the others."""
        inner_forces = self._evaluator.evaluate(flight.positions, flight.cell, info).forces
        difference = outer_forces - inner_forces
        self.lengths = differences.lengths_of(difference)
        return inner_forces + self._steps * difference

    def record(self, state: State, atoms: int) -> None:
        """Note the differences of a whole step."""
        is_alarmed = False
        if self.alarm is not None:
            is_alarmed = len(self.alarm.suspects(state.step, self._bodies.numbers, self.lengths)) > 0
        (squares,), (largest, any_alarmed), _ = self._company.meet(
            added=[float(np.square(self.lengths).sum())],
            largest=[float(self.lengths.max(initial=0)), is_alarmed],
            from_first=[],
        )
        self.is_alarmed = bool(any_alarmed)
        conserved_energy = self._integrator.conserved_energy(state)
        self.rows.append(differences.row(state.step, squares, largest, atoms, conserved_energy))
