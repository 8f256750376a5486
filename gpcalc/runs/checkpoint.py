"""A run's state between two steps, and its file: NumPy arrays and a JSON header in an .npz, with no pickle."""

import hashlib
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError
from gpcalc.runs import integrators
from gpcalc.runs.outputs import NO_MARKS
from gpcalc.runtime.files import replacing

CHECKPOINT = "checkpoint.npz"
_FORMAT, _VERSION = "gpcalc run", 1
_ATOMS = "numbers", "masses", "pbc", "positions", "momenta", "cell"


@dataclass(frozen=True)
class Checkpoint:
    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, dynamics: MolecularDynamics, marks: dict[str, Any], notes: Any) -> "Checkpoint":
        atoms = dynamics.atoms
        header = {"format": _FORMAT, "version": _VERSION, "integrator": integrators.integrator_name(dynamics)}
        header |= {"step": dynamics.nsteps, "timestep": float(dynamics.dt), "marks": dict(marks), "notes": notes}
        arrays = {"numbers": atoms.get_atomic_numbers(), "masses": atoms.get_masses(), "pbc": atoms.get_pbc()}
        arrays |= {"positions": atoms.get_positions(), "momenta": atoms.get_momenta(), "cell": atoms.cell.array.copy()}
        return cls(header | {"random": integrators.random_state(dynamics)}, arrays | integrators.variables(dynamics))

    def atoms(self) -> Atoms:
        return Atoms(**{name: self.arrays[name] for name in _ATOMS})

    def restore(self, dynamics: MolecularDynamics) -> None:
        atoms, header, arrays = dynamics.atoms, self.header, self.arrays
        if header["integrator"] != type(dynamics).__name__:
            raise InputError(f"the run used {header['integrator']}, not {type(dynamics).__name__}")
        if not np.array_equal(arrays["numbers"], atoms.numbers):
            raise InputError(
                f"the run's atoms are {self.atoms().get_chemical_formula()}, or in another order than these"
            )
        if not (np.array_equal(arrays["masses"], atoms.get_masses()) and np.array_equal(arrays["pbc"], atoms.pbc)):
            raise InputError("the run's atoms had other masses or periodic directions than these")
        if header["timestep"] != dynamics.dt:
            raise InputError(f"the run's timestep was {header['timestep']!r} in ASE's units, not {dynamics.dt!r}")
        integrators.set_random_state(dynamics, header["random"])
        integrators.set_variables(dynamics, arrays)
        atoms.set_cell(arrays["cell"], apply_constraint=False)
        atoms.set_positions(arrays["positions"], apply_constraint=False)
        atoms.set_momenta(arrays["momenta"], apply_constraint=False)
        dynamics.nsteps = header["step"]

    def save(self, folder: Path, checksums: dict[str, Any]) -> None:
        """`checksums` are those of the outputs, up to its marks."""
        header = json.dumps(self.header | {"checksums": checksums})
        contents: dict[str, Any] = self.arrays | {"header": np.frombuffer(header.encode(), np.uint8)}
        with replacing(folder / CHECKPOINT) as partial:
            np.savez(partial, **contents)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint | None":
        path = folder / CHECKPOINT
        if not path.exists():
            return None
        damaged = f"{path} is damaged, or is not a checkpoint of gpcalc's"
        with path.open("rb") as file:
            try:
                if zipfile.ZipFile(file).testzip() is not None:  # NumPy may stop reading before the checksum
                    raise InputError(damaged)
                file.seek(0)
                arrays = dict(np.load(file, allow_pickle=False))
                header = json.loads(arrays.pop("header").tobytes())
                kind, version = header["format"], header["version"]
            except Exception as error:  # damaged bytes can fail in any way
                raise InputError(damaged) from error
        if (kind, version) != (_FORMAT, _VERSION):
            raise InputError(f"{path} is {kind!r} version {version}, and this gpcalc reads {_VERSION}: upgrade it")
        if missing := _missing_parts(header, arrays):
            raise InputError(f"{damaged}: it lacks {', '.join(missing)}")
        return cls(header, arrays)


def _missing_parts(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[str]:
    """An archive's list of its files has no checksum."""
    names = [*_ATOMS, *integrators.INTEGRATORS.get(header.get("integrator", ""), ())]
    missing = [name for name in names if name not in arrays]
    missing += [key for key in ("integrator", "step", "timestep", "marks", "notes", "random") if key not in header]
    return missing + [f"the mark {key}" for key in NO_MARKS if key not in header.get("marks", NO_MARKS)]


def digest_of_checkpoint(folder: Path) -> bytes | None:
    if not (folder / CHECKPOINT).exists():
        return None
    with (folder / CHECKPOINT).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
