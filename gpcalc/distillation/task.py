"""The arguments of `distil`, checked and with their defaults filled in."""

import hashlib
import os
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.data import chemical_symbols

from gpcalc.calculator import structure_of
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.domain.structure import check_geometry
from gpcalc.dynamics.arguments import count, positive, targets
from gpcalc.errors import InputError
from gpcalc.formats.frames import frames_in
from gpcalc.students.file import Student
from gpcalc.training.arguments import checked_output
from gpcalc.training.job import beside

FRAMES_ENDING = ".frames.xyz"

_MOST_TEMPERATURES = 10
_MOST_HARD_FRAMES = 1000
_MOST_MINUTES = 100_000
# The default time step in fs, for structures whose lightest atom is below each mass.
_TIMESTEPS = {4.1: 0.5, 21.0: 1.0}
_LONGEST_TIMESTEP = 2.0


class Task(NamedTuple):
    atoms: Atoms
    path: Path
    temperatures: tuple[float, ...]
    minutes: float
    timestep: float
    earlier: ModelSource | None  # the student to go on from
    hard_frames: list[Atoms]
    seed: int

    @classmethod
    def checked(
        cls,
        *,
        structure: Any,
        output: Any,
        temperature_K: Any,
        minutes: Any,
        timestep: Any,
        student: Any,
        frames: Any,
        seed: Any,
        overwrite: bool,
    ) -> "Task":
        """Take the arguments of `distil`, or raise an `InputError` that names the bad one."""
        path = checked_output(output, may_exist=overwrite)
        if path.suffix.lower() == ".pth":
            raise InputError("a student is no SevenNet, so it cannot be a .pth file: let the name end in .safetensors")
        temperatures = tuple(dict.fromkeys(targets("temperature_K", temperature_K)))
        if not 1 <= len(temperatures) <= _MOST_TEMPERATURES or min(temperatures) <= 0:
            raise InputError(
                f"temperature_K must be from 1 to {_MOST_TEMPERATURES} numbers above 0, not {temperature_K!r}"
            )
        minutes = positive("minutes", minutes)
        if minutes > _MOST_MINUTES:
            raise InputError(f"minutes may be at most {_MOST_MINUTES:,}, but is {minutes:g}")

        atoms = _structures("structure", structure, most=1)[-1]
        hard_frames = [] if frames is None else _structures("frames", frames, _MOST_HARD_FRAMES + 1)
        if len(hard_frames) > _MOST_HARD_FRAMES:
            raise InputError(f"frames may be at most {_MOST_HARD_FRAMES:,}: choose some of them")
        timestep = _usual_timestep(atoms) if timestep is None else positive("timestep", timestep)
        earlier = None if student is None else resolve_model(student)
        task = cls(atoms, path, temperatures, minutes, timestep, earlier, hard_frames, count("seed", seed))
        task._check_earlier()
        return task

    @property
    def elements(self) -> list[int]:
        return np.unique(np.concatenate([atoms.numbers for atoms in [self.atoms, *self.hard_frames]])).tolist()

    @property
    def teachers_timestep(self) -> float:
        """That of the first frames, which need only be varied, and are costly."""
        return 2 * min(self.timestep, _usual_timestep(self.atoms))

    @property
    def frames_path(self) -> Path:
        return beside(self.path, FRAMES_ENDING)

    def identity(self) -> dict[str, Any]:
        """Return what must be the same for a distillation to go on, but for the teacher. The minutes may change."""
        checksum = hashlib.sha256()
        for atoms in [self.atoms, *self.hard_frames]:
            state = [str(atoms.info.get(name)) for name in ("charge", "spin")]
            for array in (atoms.numbers, atoms.positions, atoms.cell.array, atoms.pbc, atoms.get_masses(), state):
                checksum.update(np.asarray(array).tobytes())
        return {
            "structure": checksum.hexdigest(),
            "temperatures": self.temperatures,
            "timestep": self.timestep,
            "earlier_student": None if self.earlier is None else self.earlier.sha256,
            "seed": self.seed,
        }

    def _check_earlier(self) -> None:
        if self.earlier is None:
            return
        unknown = set(self.elements) - set(Student.read(self.earlier).design.elements)
        if unknown:
            symbol = chemical_symbols[min(unknown)]
            raise InputError(f"{self.earlier.name} does not know the element {symbol}: distil a new student")
        if self.path.exists() and self.path.samefile(self.earlier.name):
            raise InputError(f"the new student cannot replace {self.earlier.name}, which it starts from")


def _usual_timestep(atoms: Atoms) -> float:
    lightest = atoms.get_masses().min()
    return units.fs * next((step for mass, step in _TIMESTEPS.items() if lightest < mass), _LONGEST_TIMESTEP)


def _structures(name: str, given: Any, most: int) -> list[Atoms]:
    """Return the last ones of some `Atoms`, or of the frames of some files."""
    found: deque[Atoms] = deque(maxlen=most)
    for item in given if isinstance(given, list | tuple) and most > 1 else [given]:
        if isinstance(item, str | os.PathLike):
            found.extend(frames_in(Path(item).expanduser()))
        elif isinstance(item, Atoms):
            found.append(item)
        else:
            raise InputError(f"{name} must be ASE's Atoms or the path of a file, but is {item!r:.80}")
    for atoms in found:
        if not len(atoms):
            raise InputError(f"{name} has no atoms")
        check_geometry(structure_of(atoms))
    return list(found)
