"""A run's trajectory and log. Marks say how far each had got, so that both can be cut back to a checkpoint."""

import copy
import os
from pathlib import Path
from typing import Any

from ase import Atoms, units
from ase.io.trajectory import TrajectoryWriter
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError
from gpcalc.runtime.files import flush_to_disk

TRAJECTORY, LOG = "trajectory.traj", "log.csv"
NO_MARKS: dict[str, Any] = {"step": -1, TRAJECTORY: 0, LOG: 0, "head": ""}
COLUMNS = "step,time_ps,temperature_K,potential_eV,kinetic_eV,total_eV,pressure_GPa,volume_A3,density_g_cm3"
_HEAD = 48  # bytes at the start of an ASE trajectory, with the count of frames and the place of their index


def check_size(folder: Path, marks: dict[str, Any], name: str) -> None:
    """Before appending to an output."""
    path = folder / name
    if (path.stat().st_size if path.exists() else 0) != marks[name]:
        raise InputError(f"{path} was changed or removed during the run, which stops here with its state saved")


def cut_back(folder: Path, marks: dict[str, Any]) -> None:
    """An output that falls short of its mark is left as it is, for the next resume to refuse."""
    whole = [name for name in (TRAJECTORY, LOG) if (folder / name).exists()]
    whole = [name for name in whole if (folder / name).stat().st_size >= marks[name]]
    if marks[TRAJECTORY] and TRAJECTORY in whole:
        with (folder / TRAJECTORY).open("r+b") as file:
            file.write(bytes.fromhex(marks["head"]))
    for name in whole:
        if marks[name]:
            os.truncate(folder / name, marks[name])
        else:
            (folder / name).unlink()


def flush_outputs(folder: Path) -> None:
    for path in filter(Path.exists, (folder / TRAJECTORY, folder / LOG)):
        flush_to_disk(path)


def write_frame(folder: Path, dynamics: MolecularDynamics) -> dict[str, Any]:
    """Returns the marks that change."""
    path, frame = folder / TRAJECTORY, copy.copy(dynamics.atoms)
    frame.info = frame.info | {"step": dynamics.nsteps}
    with TrajectoryWriter(str(path), "a", master=True) as trajectory:
        trajectory.write(frame)
    with path.open("rb") as file:
        return {TRAJECTORY: path.stat().st_size, "head": file.read(_HEAD).hex()}


def density(atoms: Atoms) -> float:
    """In g/cm³."""
    return atoms.get_masses().sum() / atoms.cell.volume * 1e27 / units.kg


def write_row(folder: Path, dynamics: MolecularDynamics) -> dict[str, Any]:
    atoms = dynamics.atoms
    potential, kinetic = atoms.get_potential_energy(), atoms.get_kinetic_energy()
    values = [dynamics.get_time() / (1000 * units.fs), atoms.get_temperature(), potential, kinetic, potential + kinetic]
    if atoms.cell.volume and "stress" in atoms.calc.implemented_properties:
        pressure = -atoms.get_stress(include_ideal_gas=True)[:3].mean() / units.GPa
        values += [pressure, atoms.cell.volume, density(atoms)]
    cells = [str(dynamics.nsteps), *(f"{value:.12g}" for value in values)]
    with (folder / LOG).open("a") as file:
        file.write(f"{COLUMNS}\n" * (file.tell() == 0) + ",".join(cells + [""] * (9 - len(cells))) + "\n")
        return {LOG: file.tell()}
