"""Write structures in the format, and with the compression, that a file's name says."""

import contextlib
import io
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TextIO

import ase.db
import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.io.formats import UnknownFileTypeError, filetype, ioformats
from ase.io.trajectory import TrajectoryWriter
from xopen import xopen

from gpcalc.errors import InputError, warn
from gpcalc.runtime.files import replacing

Writer = Callable[[Atoms], Any]  # appends one frame to a file

_COMPRESSIONS = {".gz": "gz", ".bz2": "bz2", ".xz": "xz"}  # xopen's name for each ending
_COMPRESSION_LEVEL = 6  # of 9; the default of the gzip and xz programs
_NOT_STRUCTURES = (".7z", ".csv", ".h5", ".hdf5", ".npy", ".npz", ".parquet", ".tar", ".tgz", ".xlsx", ".zip", ".zst")
_HOLD_RESULTS = ("extxyz", "traj", "db", "json")
# The only per-atom arrays that trajectories and databases have a place for.
_STANDARD_ARRAYS = ("numbers", "positions", "tags", "masses", "momenta", "initial_charges", "initial_magmoms")
_TEXT_DTYPES = "OSU"  # NumPy's kinds for objects, bytes and strings


def _uncompressed_name(path: Path) -> Path:
    """Return a file's name without its folder, and without an ending such as .gz."""
    return Path(path.stem if path.suffix.lower() in _COMPRESSIONS else path.name)


def _create(path: Path) -> BinaryIO:
    """Open a file for writing bytes, which are compressed as its ending says."""
    compression = _COMPRESSIONS.get(path.suffix.lower())
    return xopen(path, "wb", compresslevel=_COMPRESSION_LEVEL, threads=0, format=compression)


def output_format(path: Path) -> str:
    """Return ASE's name for the format that a file's name implies, or extxyz if it implies none."""
    name = _uncompressed_name(path)
    if name.suffix.lower() in _NOT_STRUCTURES:
        raise InputError(f"cannot write {path}: gpcalc writes no {name.suffix} files; .extxyz, .traj or .db would do")
    if name.suffix.lower() in (".lmp", ".data"):
        return "lammps-data"
    try:
        kind = filetype(f"./{name}", read=False)  # with no folder, ASE takes postgres.xyz for a server
    except UnknownFileTypeError:
        return "extxyz"
    if kind not in ioformats or not ioformats[kind].can_write:
        return "extxyz"
    if path.suffix.lower() in _COMPRESSIONS and kind in ("traj", "db", "json"):
        raise InputError(f"cannot write {path}: ASE could not read a compressed {name.suffix} file back")
    return kind


def format_with_results(path: Path) -> str:
    """Return the format that a file's name implies, and refuse one that has no place for energies and forces."""
    kind = output_format(path)
    if kind not in _HOLD_RESULTS:
        raise InputError(f"{path} names the format {kind}, which cannot hold results: use .extxyz, .traj or .db")
    return kind


def write_extxyz(file: TextIO, frame: Atoms) -> None:
    """Append a frame as extended XYZ, after changing whatever in it would not be read back."""
    fitted = frame.copy()
    fitted.constraints = [item for item in frame.constraints if isinstance(item, FixAtoms | FixCartesian)]
    lost = {type(item).__name__ for item in frame.constraints if item not in fitted.constraints}
    for name in lost:
        warn(f"extxyz cannot hold the constraint {name}, so the output lacks it; a .traj file would keep it")
    fitted.calc = frame.calc
    for name, values in frame.arrays.items():
        fitted.arrays[name] = _as_columns(values)
    for name, value in frame.info.items():
        if isinstance(value, str):
            # All entries share one line, and ASE escapes quotes but not backslashes.
            fitted.info[name] = " ".join(value.splitlines()).replace("\\", "\\\\")
    ase.io.write(file, fitted, format="extxyz")


def _as_columns(values: np.ndarray) -> np.ndarray:
    """Fit a per-atom array to the columns of extended XYZ, which are split at spaces and have no unsigned type."""
    if values.ndim > 2:
        values = values.reshape(len(values), -1)
    if values.dtype.kind in _TEXT_DTYPES:
        words = [re.sub(r"\s", "_", str(value)) or "_" for value in values.ravel()]
        return np.array(words).reshape(values.shape)
    if values.dtype.kind == "u":
        return values.astype(int)
    return values


def _user_data(frame: Atoms) -> dict[str, Any]:
    """Return a frame's `info`, together with the per-atom arrays that a trajectory or a database would drop."""
    data = dict(frame.info)
    for name, values in frame.arrays.items():
        if name not in _STANDARD_ARRAYS:
            data[name] = values.tolist() if values.dtype.kind in _TEXT_DTYPES else values
    return data


def _write_to_trajectory(trajectory: TrajectoryWriter, frame: Atoms) -> None:
    stored = frame.copy()
    stored.info = _user_data(frame)
    trajectory.write(stored, **getattr(frame.calc, "results", {}))


def _write_to_database(database: Any, frame: Atoms) -> None:
    database.write(frame, data=_user_data(frame))


@contextlib.contextmanager
def frame_writer(path: Path, kind: str) -> Iterator[Writer]:
    """Begin a file in a format that holds results, and yield the function that appends a frame to it.

    The file is readable when the block ends, even if it ends in an error.
    """
    path.unlink(missing_ok=True)  # a database would be added to
    if kind == "extxyz":
        with io.TextIOWrapper(_create(path), "utf-8") as file:
            yield partial(write_extxyz, file)
    elif kind == "traj":
        with TrajectoryWriter(str(path), "w", master=True) as trajectory:
            yield partial(_write_to_trajectory, trajectory)
    else:
        database = ase.db.connect(path.absolute(), type=kind, use_lock_file=False)
        yield partial(_write_to_database, database)


def write_structure(path: Path, frame: Atoms) -> None:
    """Write one frame in any format that ASE writes. A kill leaves either the old file or the whole new one."""
    with replacing(path) as partial_file:
        _write_as(output_format(path), partial_file, frame)


def check_writable(path: Path, frame: Atoms) -> None:
    """Try the format on a scratch file. If it needs a cell, say, the user learns that before the work is done."""
    kind = output_format(path)
    with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
        try:
            _write_as(kind, Path(scratch, path.name), frame)
        except Exception as error:  # ASE's writers fail in many ways
            raise InputError(f"cannot write this structure to {path} as {kind}: {error!s:.200}") from error


def _write_as(kind: str, path: Path, frame: Atoms) -> None:
    """Write one frame in the given format, compressed as the file's ending says."""
    if kind in _HOLD_RESULTS:
        with frame_writer(path, kind) as write:
            write(frame)
        return
    options: dict[str, Any] = {}
    if kind == "lammps-data":
        options["masses"] = True  # they are all that names the elements
    # Some of ASE's writers take only a file's name, and do not compress.
    with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
        plain = scratch / _uncompressed_name(path)
        ase.io.write(plain, frame, format=kind, **options)
        with plain.open("rb") as source, _create(path) as target:
            shutil.copyfileobj(source, target)
