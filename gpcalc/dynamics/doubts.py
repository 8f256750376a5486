"""Keep how much a committee's members disagree in a run, save the frames where they do, and stop if it is too much."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.md.logger import MDLogger

from gpcalc.calculator import GPCalculator, is_committee
from gpcalc.domain.committee import force_deviations
from gpcalc.dynamics import arguments
from gpcalc.dynamics.cast import calculator_of
from gpcalc.errors import DeviationError, InputError
from gpcalc.motion import deviations
from gpcalc.motion.deviations import Threshold
from gpcalc.motion.state import POSITIONS
from gpcalc.pool.jobs.advance import Journey, Scrutiny
from gpcalc.pool.point import Point
from gpcalc.students.frames import append_frames

# Their names in a checkpoint.
_ROWS = "force_deviations"
_NEXT_SAVE = "first_step_to_save"

_MOST_PIECES = 500
_SAVED_FRAME = re.compile(rb"\bstep=(\d+) largest_force_deviation=(\S+)")


def largest_deviation(atoms: Atoms) -> float | None:
    """Return the largest deviation of any atom's force in eV/Å, or None if the calculator is no committee."""
    if not isinstance(atoms.calc, GPCalculator) or not is_committee(atoms.calc):
        return None
    return float(force_deviations(atoms.calc.get_property("forces_comm", atoms)).max())


class Doubts:
    """`Dynamics` describes the arguments. Steps are counted as the ranks count them."""

    def __init__(self, uncertain_frames: Any, save_above: Any, save_interval: Any, stop_above: Any) -> None:
        if (uncertain_frames is None) != (save_above is None):
            raise InputError("uncertain_frames and save_above need each other: a file, and a deviation in eV/Å")
        self._path = None if uncertain_frames is None else arguments.frames_file("uncertain_frames", uncertain_frames)
        self._saving = Threshold() if save_above is None else Threshold(arguments.positive("save_above", save_above))
        self._stopping = Threshold() if stop_above is None else Threshold(arguments.positive("stop_above", stop_above))
        self._interval = max(arguments.count("save_interval", save_interval), 1)
        self._pieces = [np.empty((0, deviations.COLUMNS))]
        self._last_step = -1
        self._saved_before: set[tuple[int, float]] = set()  # so that a step which is made again is not saved again

    def check(self, calc: GPCalculator) -> None:
        """Refuse thresholds that the calculator could never pass."""
        if min(self._saving.limit, self._stopping.limit) < math.inf and not is_committee(calc):
            raise InputError("save_above and stop_above need a committee: give GPCalculator a list of models")

    def accompany(self, journey: Journey, atoms: Atoms) -> None:
        """If the calculator is a committee, hear of a journey's deviations, and stop it at the thresholds."""
        calc = calculator_of(atoms)
        self.check(calc)
        if not is_committee(calc):
            return
        journey.scrutiny = Scrutiny(
            thresholds=lambda: (self._saving, self._stopping),
            on_rows=self._take,
            on_stop=lambda point: self._judge(point, atoms, journey.step_offset),
        )

    def rows(self) -> np.ndarray:
        self._pieces = [np.concatenate(self._pieces)]
        return self._pieces[0]

    def _take(self, rows: np.ndarray) -> None:
        rows = rows[rows[:, deviations.STEP] > self._last_step]
        if len(rows):
            self._pieces.append(rows)
            self._last_step = int(rows[-1, deviations.STEP])
        if len(self._pieces) > _MOST_PIECES:
            self.rows()

    def _judge(self, point: Point, atoms: Atoms, step_offset: int) -> None:
        """Raises a `DeviationError` if the run must stop at this point."""
        assert point.evaluation is not None
        members = point.evaluation.members()
        assert members is not None
        step = point.common.step
        lengths = force_deviations(members.forces)
        worst = int(lengths.argmax())
        largest = float(lengths[worst])
        must_stop = self._stopping.is_passed(step, largest)
        if self._saving.is_passed(step, largest) or (must_stop and largest > self._saving.limit):
            self._saving = self._saving._replace(first_step=step + self._interval)
            self._save(point, atoms, step + step_offset, lengths)
        if must_stop:
            self._stopping = self._stopping._replace(first_step=step + 1)  # so the user may go on
            raise DeviationError(
                f"at step {step + step_offset}, the committee's forces on atom {worst} "
                f"({chemical_symbols[atoms.numbers[worst]]}) deviate by {largest:.3g} eV/Å, and the run stops above "
                f"{self._stopping.limit:g}. The atoms are left at that step."
            )

    def _save(self, point: Point, atoms: Atoms, step: int, lengths: np.ndarray) -> None:
        """The frame has no energy and no forces, which could later pass for its labels."""
        assert self._path is not None
        largest = float(lengths.max())
        if (step, largest) in self._saved_before:
            return
        self._saved_before.add((step, largest))
        frame = Atoms(atoms.numbers, point.arrays[POSITIONS].whole(), cell=point.common.cell, pbc=atoms.pbc)
        frame.info = {"step": step, "largest_force_deviation": largest}
        frame.info |= {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info}
        frame.arrays["force_deviation"] = lengths
        self._path.parent.mkdir(parents=True, exist_ok=True)
        append_frames(self._path, [frame])

    def variables(self) -> dict[str, np.ndarray]:
        if self._last_step < 0:
            return {}
        return {_ROWS: self.rows(), _NEXT_SAVE: np.array(self._saving.first_step)}

    def set_variables(self, variables: Mapping[str, np.ndarray]) -> None:
        if _ROWS not in variables:
            return
        self._pieces = [variables[_ROWS]]
        self._last_step = int(variables[_ROWS][-1, deviations.STEP])
        self._saving = self._saving._replace(first_step=int(variables[_NEXT_SAVE]))
        if self._path is not None and self._path.is_file():
            with self._path.open("rb") as file:
                matches = filter(None, map(_SAVED_FRAME.search, file))
                self._saved_before = {(int(match[1]), float(match[2])) for match in matches}


class DeviationLogger(MDLogger):
    """ASE's log of the energies, with the largest deviation of a committee's forces as a last column."""

    def __init__(self, dynamics: Any, atoms: Atoms, logfile: Any) -> None:
        super().__init__(dynamics, atoms, logfile, header=False, comm=dynamics.comm)
        self._ases_format = self.fmt.rstrip("\n")
        self.logfile.write(f"{self.hdr} {'Fdev[eV/A]':>11}\n")

    def __call__(self) -> None:
        largest = largest_deviation(self.atoms)
        self.fmt = f"{self._ases_format} {math.nan if largest is None else largest:11.4f}\n"
        super().__call__()
