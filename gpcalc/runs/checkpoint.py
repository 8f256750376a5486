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
from gpcalc.runs.outputs import NO_MARKS, Marks
from gpcalc.runtime.files import replacing

CHECKPOINT = "checkpoint.npz"

_FORMAT = "gpcalc run"
_VERSION = 2
_ARRAYS_OF_ATOMS = ("numbers", "masses", "pbc", "positions", "momenta", "cell")
_REQUIRED_IN_HEADER = ("integrator", "step", "timestep", "marks", "notes", "random")


@dataclass(frozen=True)
class Checkpoint:
    """Everything that is needed to go on from a step.

    Attributes:
        header: What JSON holds: the step, the marks of the outputs, the state of the random numbers, and so on.
        arrays: Those of the atoms, in ASE's units, and the integrator's variables.
    """

    header: dict[str, Any]
    arrays: dict[str, np.ndarray]

    @classmethod
    def of(cls, dynamics: MolecularDynamics, marks: Marks, notes: Any) -> "Checkpoint":
        """Copy the state of an integrator that is between two steps."""
        atoms = dynamics.atoms
        variables = integrators.variables(dynamics)
        header = {
            "format": _FORMAT,
            "version": _VERSION,
            "integrator": integrators.integrator_name(dynamics),
            "setup": integrators.setup(dynamics),
            "variables": list(variables),
            "step": dynamics.nsteps,
            "timestep": float(dynamics.dt),
            "marks": dict(marks),
            "notes": notes,
            "random": integrators.random_state(dynamics),
        }
        arrays = {
            "numbers": atoms.get_atomic_numbers(),
            "masses": atoms.get_masses(),
            "pbc": atoms.get_pbc(),
            "positions": atoms.get_positions(),
            "momenta": atoms.get_momenta(),
            "cell": atoms.cell.array.copy(),
        }
        return cls(header, arrays | variables)

    def atoms(self) -> Atoms:
        """Return the stored atoms, which have no constraints and no calculator."""
        return Atoms(**{name: self.arrays[name] for name in _ARRAYS_OF_ATOMS})

    def restore(self, dynamics: MolecularDynamics) -> None:
        """Put an integrator and its atoms into the stored state.

        Raises:
            InputError: They were not made in the same way as those that were stored. The atoms are then as before.
        """
        self._check_same_setup(dynamics)
        integrators.set_random_state(dynamics, self.header["random"])
        atoms = dynamics.atoms
        before = (atoms.cell.array.copy(), atoms.get_positions(), atoms.get_momenta(), dynamics.nsteps)
        _move(dynamics, self.arrays["cell"], self.arrays["positions"], self.arrays["momenta"], self.header["step"])
        try:
            integrators.set_variables(dynamics, self.arrays)
        except InputError:
            _move(dynamics, *before)
            raise

    def _check_same_setup(self, dynamics: MolecularDynamics) -> None:
        atoms = dynamics.atoms
        if self.header["integrator"] != type(dynamics).__name__:
            raise InputError(f"the run used {self.header['integrator']}, not {type(dynamics).__name__}")
        if not np.array_equal(self.arrays["numbers"], atoms.numbers):
            formula = self.atoms().get_chemical_formula()
            raise InputError(f"the run's atoms are {formula}, or in another order than these")
        has_same_masses = np.array_equal(self.arrays["masses"], atoms.get_masses())
        if not has_same_masses or not np.array_equal(self.arrays["pbc"], atoms.pbc):
            raise InputError("the run's atoms had other masses or periodic directions than these")
        if self.header["timestep"] != dynamics.dt:
            raise InputError(f"the run's timestep was {self.header['timestep']!r} in ASE's units, not {dynamics.dt!r}")
        setup = integrators.setup(dynamics)
        for name, value in self.header.get("setup", {}).items():
            if setup[name] != value:
                raise InputError(f"the run was made with {name}={value!r}, not {setup[name]!r}")

    def save(self, folder: Path, additions: dict[str, Any]) -> None:
        """Replace the folder's checkpoint atomically, with further entries in its header."""
        header = json.dumps(self.header | additions)
        contents: dict[str, Any] = self.arrays | {"header": np.frombuffer(header.encode(), np.uint8)}
        with replacing(folder / CHECKPOINT) as partial:
            np.savez(partial, **contents)

    @classmethod
    def load(cls, folder: Path) -> "Checkpoint | None":
        """Return the folder's checkpoint, or None if it has none.

        Raises:
            InputError: The file is damaged, or a later gpcalc has written it.
        """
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
                kind = header["format"]
                version = header["version"]
            except Exception as error:  # damaged bytes can fail in any way
                raise InputError(damaged) from error
        if kind != _FORMAT or version not in range(1, _VERSION + 1):
            known = f"this gpcalc reads versions 1 to {_VERSION}"
            raise InputError(f"{path} is {kind!r} version {version}, and {known}: upgrade it")
        if missing := _missing_parts(header, arrays):
            raise InputError(f"{damaged}: it lacks {', '.join(missing)}")
        return cls(header, arrays)


def _move(dynamics: MolecularDynamics, cell: np.ndarray, positions: np.ndarray, momenta: np.ndarray, step: int) -> None:
    # Applying the constraints once more could change the last bits.
    dynamics.atoms.set_cell(cell, apply_constraint=False)
    dynamics.atoms.set_positions(positions, apply_constraint=False)
    dynamics.atoms.set_momenta(momenta, apply_constraint=False)
    dynamics.nsteps = step


def _missing_parts(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> list[str]:
    """Name what a checkpoint lacks. An archive's list of its files has no checksum, so damage there can hide one."""
    in_version_1 = integrators.INTEGRATORS.get(header.get("integrator", ""), {})
    variables = header.get("variables", in_version_1)
    missing = [name for name in _ARRAYS_OF_ATOMS if name not in arrays]
    missing += [name for name in variables if name not in arrays]
    missing += [key for key in _REQUIRED_IN_HEADER if key not in header]
    if "marks" in header:
        missing += [f"the mark {key}" for key in NO_MARKS if key not in header["marks"]]
    return missing


def digest_of_checkpoint(folder: Path) -> bytes | None:
    """Return a hash of the folder's checkpoint, or None if it has none. It changes whenever a job saves its state."""
    if not (folder / CHECKPOINT).exists():
        return None
    with (folder / CHECKPOINT).open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
