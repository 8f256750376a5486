"""A run's two outputs, the trajectory and the log: appending to them, and cutting them back to a checkpoint.

Marks say how far the outputs had got at some step. Every checkpoint stores them, as a dictionary:

    "step"             the last step that has been recorded, or -1 before the first
    "trajectory.traj"  the size of that file in bytes
    "log.csv"          the size of that file in bytes
    "head"             the head of the trajectory, in hexadecimal; see `ase_private.trajectory`
"""

import copy
import os
from pathlib import Path
from typing import Any

from ase.io.trajectory import TrajectoryWriter
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError
from gpcalc.runs.ase_private import trajectory
from gpcalc.runs.log import COLUMNS, OPTIONAL_COLUMNS
from gpcalc.runtime.files import flush_to_disk

Marks = dict[str, Any]

TRAJECTORY = "trajectory.traj"
LOG = "log.csv"
OUTPUTS = (TRAJECTORY, LOG)
NO_MARKS: Marks = {"step": -1, TRAJECTORY: 0, LOG: 0, "head": ""}


def write_frame(folder: Path, dynamics: MolecularDynamics) -> Marks:
    """Append the atoms and their results to the trajectory, and return the marks that change."""
    path = folder / TRAJECTORY
    frame = copy.copy(dynamics.atoms)  # a shallow copy keeps the calculator, and leaves the user's info alone
    frame.info = frame.info | {"step": dynamics.nsteps}
    with TrajectoryWriter(str(path), "a", master=True) as writer:
        writer.write(frame)
    return {TRAJECTORY: path.stat().st_size, "head": trajectory.read_head(path).hex()}


def write_row(folder: Path, row: dict[str, float]) -> Marks:
    """Append a row to the log, and return the marks that change. A log keeps the columns that its title line has."""
    with (folder / LOG).open("a+") as file:
        if file.tell() == 0:
            file.write(",".join([*COLUMNS, *(name for name in OPTIONAL_COLUMNS if name in row)]) + "\n")
        file.seek(0)
        columns = file.readline().strip().split(",")
        cells = [f"{row[name]:.12g}" if name in row else "" for name in columns]
        file.seek(0, os.SEEK_END)
        file.write(",".join(cells) + "\n")
        return {LOG: file.tell()}


def check_size(folder: Path, marks: Marks, name: str) -> None:
    """Refuse to append to an output that does not end where the run has left it."""
    path = folder / name
    size = path.stat().st_size if path.exists() else 0
    if size != marks[name]:
        raise InputError(f"{path} was changed or removed during the run, which stops here with its state saved")


def flush_outputs(folder: Path) -> None:
    """Wait until the outputs are on the disk, so that a checkpoint may refer to them."""
    for name in OUTPUTS:
        if (folder / name).exists():
            flush_to_disk(folder / name)


def cut_back(folder: Path, marks: Marks) -> None:
    """Remove from the outputs whatever was written after the marks were taken.

    An output that falls short of its mark is left as it is, for the next resume to refuse.
    """
    for name in OUTPUTS:
        path = folder / name
        if not path.exists() or path.stat().st_size < marks[name]:
            continue
        if marks[name] == 0:
            path.unlink()
            continue
        if name == TRAJECTORY:
            # The head goes first, so that it never counts a frame that is gone.
            trajectory.restore_head(path, bytes.fromhex(marks["head"]))
        os.truncate(path, marks[name])
