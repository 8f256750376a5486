"""Dynamics in the small cells, and the teacher's labels for what it visits.

A *walker* is one cell at one of the temperatures that were asked for. Half of the *excursions* carry a walker on. The
others start from one, are hotter and strained, and are then dropped, so a walker never melts because of them.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from ase import Atoms, units

from gpcalc.calculator import GPCalculator
from gpcalc.distillation.timetable import Timetable
from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import ExplosionError
from gpcalc.motion.differences import lengths_of
from gpcalc.students.frames import labelled_frame, teacher_of

AS_ASKED = "as-asked"
HARSH = "hotter-and-strained"
RATTLED = "rattled"
ASTRAY = "astray"  # where a student had gone wrong in an excursion
GIVEN = "given"  # by the user, usually since a student had failed there in a run

_MOST_EXTRA_KELVIN = 350.0  # of a harsh excursion; below this, it is up to twice as hot as asked
_SCALES = (0.975, 1.02)  # of its cell's lengths
_SHEAR = 0.005  # the standard deviation of each of its strains beyond that
_FRAMES_PER_EXCURSION = 12
_TEACHERS_STRIDE = 3  # steps between frames
_LEAST_STRIDE = 20
_MOST_FRAMES_PER_STAGE = 170  # more would teach little, and the walkers need the time to settle
_RATTLED_SHARE = 0.12  # of the frames, and of the atoms in one
_RATTLE = 0.07  # Å
_CALM_FORCE = 6.0  # eV/Å
_MOST_CALMING_STEPS = 30
ABSURD_FORCE = 60.0  # eV/Å; a frame that has one teaches nothing
_WILD_ERROR = 2.0  # eV/Å


class Walker(NamedTuple):
    atoms: Atoms  # it changes in place
    kelvin: float


def hottest_for(kelvin: float) -> float:
    """Return the highest temperature of an excursion from a walker."""
    return kelvin + min(kelvin, _MOST_EXTRA_KELVIN)


def is_wild(largest_error: float, forces: np.ndarray) -> bool:
    """Say whether a student with this error on an atom has left all that it knows, given the teacher's forces."""
    return not largest_error < max(_WILD_ERROR, lengths_of(forces).max() / 2)


def draw_momenta(atoms: Atoms, kelvin: float, rng: np.random.Generator) -> None:
    atoms.set_momenta(rng.normal(size=(len(atoms), 3)) * np.sqrt(units.kB * kelvin * atoms.get_masses())[:, None])


class Sampler:
    """Makes the excursions.

    Attributes:
        walkers: They take turns. The first ones are those of the first cell, one for each temperature.
    """

    def __init__(
        self,
        teacher: GPCalculator,
        walkers: list[Walker],
        timestep: float,
        teachers_timestep: float,
        rng: np.random.Generator,
    ) -> None:
        self.walkers = walkers
        self._teacher = teacher
        self._timestep = timestep
        self._teachers_timestep = teachers_timestep
        self._rng = rng
        self._excursions = 0
        self._seconds_per_label = 0.0
        self._seconds_per_step = np.inf  # of the student

    def label(self, atoms: Atoms, kind: str, kelvin: float) -> list[Atoms]:
        """Return the frame with the teacher's results, or nothing if those are absurd."""
        started = time.monotonic()
        forces = self._teacher.get_forces(atoms)
        self._seconds_per_label = time.monotonic() - started
        if abs(forces).max() > ABSURD_FORCE:
            return []
        info = teacher_of(self._teacher.parameters) | {"sampling": kind, "temperature_K": round(kelvin, 1)}
        return [labelled_frame(atoms, self._teacher.results, info)]

    def sample(self, student: GPCalculator | None, timetable: Timetable) -> Iterator[Atoms]:
        """Yield labelled frames until the stage is over. With no student, the teacher runs the dynamics itself."""
        seconds_per_frame = timetable.seconds_left() / _MOST_FRAMES_PER_STAGE
        while True:
            turn, is_harsh = divmod(self._excursions, 2)
            self._excursions += 1
            stride = _TEACHERS_STRIDE
            if student is not None:  # the dynamics then takes at least as long as the labels
                seconds = max(seconds_per_frame - self._seconds_per_label, self._seconds_per_label)
                stride = max(round(seconds / self._seconds_per_step), _LEAST_STRIDE)
            walker = self.walkers[turn % len(self.walkers)]
            with contextlib.suppress(ExplosionError):
                yield from self._excursion(walker, bool(is_harsh), student, stride, timetable)
            if timetable.seconds_left() <= 0:
                return

    def _excursion(
        self, walker: Walker, is_harsh: bool, student: GPCalculator | None, stride: int, timetable: Timetable
    ) -> Iterator[Atoms]:
        rng = self._rng
        self.warm_up(walker)
        atoms = walker.atoms.copy()
        atoms.calc = self._teacher if student is None else student
        kelvin = walker.kelvin
        if is_harsh:
            kelvin += rng.uniform(0.4, 1) * (hottest_for(kelvin) - kelvin)
            atoms.set_momenta(atoms.get_momenta() * np.sqrt(kelvin / walker.kelvin))
            if atoms.pbc.any():
                deformation = rng.uniform(*_SCALES) * np.eye(3) + rng.normal(scale=_SHEAR, size=(3, 3))
                atoms.cell = atoms.cell.array @ deformation
                atoms.positions = atoms.positions @ deformation

        timestep = self._teachers_timestep if student is None else self._timestep
        damping = (60 if is_harsh or student is None else 400) * timestep
        md = Dynamics(atoms, timestep, temperature_K=kelvin, damping=damping, seed=int(rng.integers(2**32)))
        for _ in range(_FRAMES_PER_EXCURSION):
            started = time.monotonic()
            md.run(stride)
            if student is not None:
                self._seconds_per_step = (time.monotonic() - started) / stride
            moved_by = atoms.get_forces(apply_constraint=False)
            frames = self.label(atoms, HARSH if is_harsh else AS_ASKED, kelvin)
            if not frames:
                return
            forces = frames[0].get_forces()
            if is_wild(lengths_of(forces - moved_by).max(), forces):
                frames[0].info["sampling"] = ASTRAY
                yield frames[0]
                return
            if not is_harsh:
                walker.atoms.positions = atoms.positions
                walker.atoms.set_momenta(atoms.get_momenta())
            yield frames[0]
            if rng.random() < _RATTLED_SHARE:
                yield from self.label(self._rattled(atoms), RATTLED, kelvin)
            if timetable.seconds_left() <= 0:
                return

    def warm_up(self, walker: Walker) -> None:
        """Unless it has been done, move a walker downhill until no force is violent, and give it momenta."""
        atoms = walker.atoms
        if atoms.has("momenta"):
            return
        atoms.calc = self._teacher
        for _ in range(_MOST_CALMING_STEPS):
            forces = atoms.get_forces()
            sizes = lengths_of(forces)
            if sizes.max() < _CALM_FORCE:
                break
            atoms.positions += 0.01 * forces / np.maximum(sizes / 10, 1)[:, None]  # by at most 0.1 Å
        atoms.calc = None
        draw_momenta(atoms, walker.kelvin, self._rng)

    def _rattled(self, atoms: Atoms) -> Atoms:
        """Push a few atoms further than heat does, so that the student learns the walls around its range."""
        rattled = atoms.copy()
        chosen = self._rng.choice(len(atoms), max(round(_RATTLED_SHARE * len(atoms)), 1), replace=False)
        rattled.positions[chosen] += self._rng.normal(scale=_RATTLE, size=(len(chosen), 3))
        return rattled
