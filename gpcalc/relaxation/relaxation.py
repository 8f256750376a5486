"""One structure's way down to a minimum of its energy, or under pressure of its enthalpy."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from gpcalc.domain.conventions import VOIGT
from gpcalc.domain.structure import check_geometry
from gpcalc.errors import ExplosionError, InputError
from gpcalc.relaxation.coordinates import Coordinates
from gpcalc.relaxation.goal import Goal, Problem, Relaxed
from gpcalc.relaxation.lbfgs import InverseHessian
from gpcalc.relaxation.symmetry import Symmetry

_FIRST_SOFTNESS = 1 / 70  # Å²/eV, which suits the stiffest bonds
_MOST_GUESSED_SOFTNESS = 1000.0
_LONGEST_MOVE = 0.2  # Å, of any row in one step
_HARMLESS_RISE = 1e-3  # eV, with the next; a step that goes further uphill is taken back
_HARMLESS_RISE_PER_ATOM = 1e-5  # eV, for the rounding of float32
_COLLAPSED = 0.5  # Å between two atoms
_MOST_STRETCH = 10  # of the cell, in any direction
_FROM_VOIGT = np.array([[VOIGT.index((min(a, b), max(a, b))) for b in range(3)] for a in range(3)])


class _Point(NamedTuple):
    """Where the next step starts from."""

    rows: np.ndarray
    enthalpy: float
    gradient: np.ndarray


class Relaxation:
    """Evaluate `structure` and call `take`, again and again. Nothing depends on a clock or on other structures.

    Attributes:
        structure: The one to evaluate next.
        steps: The moves so far. There has been one more evaluation.

    Raises:
        InputError: If the goal does not fit the structure.
    """

    def __init__(self, problem: Problem, goal: Goal) -> None:
        structure, free, tolerance = problem
        with_cell = goal.with_cell and bool(structure.pbc.any())
        if with_cell and goal.pressure and not structure.volume:
            raise InputError("a pressure needs a volume, but the cell is not 3D")
        if with_cell and free is not None and (free.any(axis=1) != free.all(axis=1)).any():
            raise InputError("the cell cannot be relaxed together with FixCartesian")
        is_partly_open = with_cell and not structure.pbc.all()
        if tolerance or is_partly_open:  # the others are checked when they are evaluated
            check_geometry(structure)

        self._symmetry = Symmetry(structure, free, tolerance, with_cell) if tolerance else None
        self.structure = structure if self._symmetry is None else self._symmetry.structure
        self._projector = None  # onto the span of the periodic vectors, so that a sheet keeps its vacuum
        if is_partly_open:
            periodic = self.structure.cell[structure.pbc]
            self._projector = np.linalg.pinv(periodic) @ periodic
        self.steps = 0
        self._goal = goal
        self._free = free
        self._pressure = goal.pressure if with_cell else 0.0
        self._coordinates = Coordinates(self.structure, with_cell)
        self._rows = self._coordinates.first
        self._inverse_hessian = InverseHessian(self._rows.size, _FIRST_SOFTNESS)
        self._base: _Point | None = None
        self._longest_move = _LONGEST_MOVE
        self._first_shortest = math.inf
        self._is_converged = False

    def take(self, energy: float, forces: np.ndarray, virial: np.ndarray, shortest: float) -> bool:
        """Learn from the results of `structure`, and say whether that is the last one. If not, it is replaced.

        Args:
            energy: In eV.
            forces: [atoms, 3], in eV/Å.
            virial: [6], in eV: the stress times the volume.
            shortest: The distance of the closest pair, in Å. If it is above 0.5, any such number will do.

        Raises:
            ExplosionError: If the structure has collapsed or blown apart.
        """
        if self.steps == 0:
            self._first_shortest = shortest
        elif shortest < min(_COLLAPSED, self._first_shortest / 1.1):
            raise ExplosionError(f"two atoms have fallen into each other, and are {shortest:.2f} Å apart")

        work = self._pressure * self.structure.volume if self._pressure else 0.0
        forces, tensor = self._allowed(forces, virial, work)
        largest = _longest(forces)
        if self._coordinates.with_cell:
            largest = max(largest, _longest(tensor) / len(forces))
        self._is_converged = largest < self._goal.fmax
        if self._is_converged or self.steps >= self._goal.steps:
            return True

        gradient = self._coordinates.gradient(forces, tensor)
        self._move_from(self._next_base(_Point(self._rows, energy + work, gradient)))
        self.steps += 1
        return False

    def ending(self, results: dict[str, Any]) -> Relaxed:
        """Describe the last structure, which has these results."""
        return Relaxed(self.structure.positions, self.structure.cell, results, self.steps, self._is_converged)

    def failure(self, error: object) -> str:
        """Word an error that `structure` or its results have caused."""
        if self.steps == 0:
            return str(error)
        finding, _, _ = str(error).partition(";")  # the advice on units does not fit a structure that began well
        return f"the relaxation exploded at step {self.steps}: {finding}"

    def _allowed(self, forces: np.ndarray, virial: np.ndarray, work: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the forces, and the enthalpy's [3, 3] derivative by a strain, without the parts that are held."""
        tensor = virial[_FROM_VOIGT]
        if work:
            tensor += work * np.eye(3)
        if self._projector is not None:
            tensor = self._projector @ tensor @ self._projector
        if self._free is not None:
            forces = forces * self._free
        if self._symmetry is not None:
            forces = self._symmetry.average_vectors(forces)
            tensor = self._symmetry.average_tensor(tensor)
        return forces, tensor

    def _next_base(self, point: _Point) -> _Point:
        """Learn from the last step. Return its end, or its beginning if it has gone uphill."""
        base = self._base
        if base is not None:
            step = point.rows - base.rows
            if not self._inverse_hessian.learn(step.ravel(), (point.gradient - base.gradient).ravel()):
                self._inverse_hessian.softness = min(2 * self._inverse_hessian.softness, _MOST_GUESSED_SOFTNESS)
            if point.enthalpy - base.enthalpy > _HARMLESS_RISE + _HARMLESS_RISE_PER_ATOM * len(step):
                self._longest_move = _longest(step) / 2
                return base
            self._longest_move = min(2 * self._longest_move, _LONGEST_MOVE)
        self._base = point
        return point

    def _move_from(self, base: _Point) -> None:
        move = self._inverse_hessian.times(base.gradient.ravel()).reshape(-1, 3)
        if self._symmetry is not None:  # rounding errors would grow along an unstable mode
            atoms = len(self.structure.numbers)
            move[:atoms] = self._symmetry.average_vectors(move[:atoms])
            if self._coordinates.with_cell:
                move[atoms:] = self._symmetry.average_tensor(move[atoms:])
        self._rows = base.rows - move * (self._longest_move / max(_longest(move), self._longest_move))
        positions, cell = self._coordinates.place(self._rows)
        least, _, most = self._coordinates.stretches.tolist()
        if max(-least, most) > math.log(_MOST_STRETCH):
            change = "grown" if most > -least else "shrunk"
            raise ExplosionError(f"the cell has {change} by a factor of {_MOST_STRETCH} in one direction")
        self.structure = replace(self.structure, positions=positions, cell=cell)


def _longest(rows: np.ndarray) -> float:
    return math.sqrt(np.einsum("ij,ij->i", rows, rows).max(initial=0))
