"""Keep the differences between a student's forces and its teacher's, and tell the user when they show trouble."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from gpcalc.domain.structure import list_briefly
from gpcalc.errors import warn
from gpcalc.motion import differences
from gpcalc.motion.differences import Alarm
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.students.frames import DIFFERENCES, append_frames, labelled_frame

ROWS = "force_differences"  # their name in a checkpoint

_QUIET_STEPS = 50  # after a failure; the next frames would be much the same
_MOST_FAILED_FRAMES = 100
_MOST_PIECES = 500
_MOST_DRIFT = 1e-3  # eV per atom and ps
_LEAST_ROWS = 5  # for a drift
_SUDDEN_CHANGE = 0.02  # eV per atom, which is a drift however soon it comes


def drift_of(times: np.ndarray, energies: np.ndarray, atoms: int) -> float:
    """Return the slope of the best straight line, in eV per atom and ps. The times are in ASE's units."""
    centred = (times - times.mean()) / PICOSECOND
    return float((centred * (energies - energies.mean())).sum() / np.square(centred).sum()) / atoms


class Watch:
    """Rows and steps are counted as the ranks count them.

    Attributes:
        limits: [atomic number], eV/Å. The caller sets them before it asks for the alarm.
        last_step: That of the last row, or -1.
    """

    limits: np.ndarray

    def __init__(self, failed_frames: Path | None) -> None:
        self.last_step = -1
        self._failed_frames = failed_frames
        self._pieces = [np.empty((0, differences.COLUMNS))]
        self._window = self._pieces[0]  # the rows in which the next drift is looked for
        self._first_comparable_step = 0
        self._first_step_of_alarm = 0
        self._failures = 0
        self._drifts = 0

    def rows(self) -> np.ndarray:
        self._pieces = [np.concatenate(self._pieces)]
        return self._pieces[0]

    def last_row(self) -> np.ndarray:
        return self._pieces[-1][-1]

    def go_on_from(self, rows: np.ndarray) -> None:
        """Take the rows of a checkpoint in place of any others."""
        self._pieces = [rows]
        self.last_step = int(rows[-1, differences.STEP]) if len(rows) else -1
        self._first_step_of_alarm = self.last_step + 1
        self.forget_energies(self.last_step)

    def forget_energies(self, step: int) -> None:
        """Say that the user has changed something at this step, so that a jump of the energy is no drift."""
        self._window = self._window[:0]
        self._first_comparable_step = step + 1

    def alarm(self) -> Alarm:
        return Alarm(self.limits, self._first_step_of_alarm)

    def take(self, rows: np.ndarray, timestep: float, atoms: int, step_offset: int) -> None:
        """Keep the rows that are new, and warn if the conserved energy has drifted over the last picosecond."""
        rows = rows[rows[:, differences.STEP] > self.last_step]
        if not len(rows):
            return
        self._pieces.append(rows)
        self.last_step = int(rows[-1, differences.STEP])
        if len(self._pieces) > _MOST_PIECES:
            self.rows()

        window = np.concatenate([self._window, rows[rows[:, differences.STEP] >= self._first_comparable_step]])
        self._window = window
        if len(window) < _LEAST_ROWS:
            return
        times = timestep * window[:, differences.STEP]
        energies = window[:, differences.CONSERVED_ENERGY]
        if times[-1] - times[0] < PICOSECOND and abs(energies[-1] - energies[0]) < _SUDDEN_CHANGE * atoms:
            return
        self._window = window[-1:]
        drift = drift_of(times, energies, atoms)
        if abs(drift) > _MOST_DRIFT:
            self._drifts += 1
            first, last = window[[0, -1], differences.STEP].astype(int) + step_offset
            _warn_ever_less(
                self._drifts,
                f"from step {first} to {last}, the conserved energy drifts by {1e3 * drift:.3g} meV per atom and ps. "
                "Take a shorter time step, heavier hydrogens or a better student.",
            )

    def judge(
        self, step: int, step_offset: int, atoms: Atoms, lengths: np.ndarray, results: Mapping, teacher: dict[str, Any]
    ) -> None:
        """Warn of atoms whose differences, of these lengths, are too large, and save the frame with its `results`."""
        suspects = self.alarm().suspects(step, atoms.numbers, lengths)
        if not len(suspects):
            return
        self._first_step_of_alarm = step + _QUIET_STEPS
        self._failures += 1
        advice = "To distil on from such frames, save them with failed_frames (--failed-frames)."
        if self._failed_frames is not None:
            advice = f"The first {_MOST_FAILED_FRAMES} such frames go to {self._failed_frames}, for `gpcalc distil`."
            if self._failures <= _MOST_FAILED_FRAMES:
                frame = labelled_frame(atoms, results, teacher | {"step": step + step_offset})
                frame.arrays[DIFFERENCES] = lengths
                self._failed_frames.parent.mkdir(parents=True, exist_ok=True)
                append_frames(self._failed_frames, [frame])

        suspects = suspects[np.argsort(-lengths[suspects] / self.limits[atoms.numbers[suspects]])]
        names = list_briefly(f"{atom} ({chemical_symbols[atoms.numbers[atom]]})" for atom in suspects)
        worst = suspects[0]
        _warn_ever_less(
            self._failures,
            f"at step {step + step_offset}, the student is out of its range at atom {names}: the force on atom {worst} "
            f"is {lengths[worst]:.3g} eV/Å from the teacher's, and the limit is "
            f"{self.limits[atoms.numbers[worst]]:.3g}. {advice}",
        )


def _warn_ever_less(count: int, text: str) -> None:
    """Warn the first time, the second, the fourth and so on."""
    if count.bit_count() == 1:
        warn(text if count == 1 else f"{text} This has now happened {count} times.")
