"""Write structures in the format, and with the compression, that a file's name says."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

import ase.db
import ase.io
import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.io.formats import UnknownFileTypeError, filetype, ioformats
from ase.io.trajectory import TrajectoryWriter

from gpcalc.errors import InputError, warn
from gpcalc.runtime.files import replacing

Writer = Callable[[Atoms], Any]

_COMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_NOT_STRUCTURES = (".7z", ".csv", ".h5", ".hdf5", ".npy", ".npz", ".parquet", ".tar", ".tgz", ".xlsx", ".zip", ".zst")
_HOLD_RESULTS = ("extxyz", "traj", "db", "json")
# The only per-atom arrays that trajectories and databases have a place for.
_STANDARD_ARRAYS = ("numbers", "positions", "tags", "masses", "momenta", "initial_charges", "initial_magmoms")


def output_format(path: Path) -> str:
    """ASE's name for it. A name that implies none gets extxyz."""
    compressed = path.suffix.lower() in _COMPRESSORS
    name = Path(path.stem if compressed else path.name)
    if name.suffix.lower() in _NOT_STRUCTURES:
        raise InputError(f"cannot write {path}: gpcalc writes no {name.suffix} files; .extxyz, .traj or .db would do")
    kind = "lammps-data" if name.suffix.lower() in (".lmp", ".data") else "extxyz"
    if kind == "extxyz":
        with contextlib.suppress(UnknownFileTypeError):  # with no folder, ASE takes postgres.xyz for a server
            found = filetype(f"./{name}", read=False)
            kind = found if found in ioformats and ioformats[found].can_write else kind
    if compressed and kind in ("traj", "db", "json"):
        raise InputError(f"cannot write {path}: ASE could not read a compressed {name.suffix} file back")
    return kind


def format_with_results(path: Path) -> str:
    if (kind := output_format(path)) not in _HOLD_RESULTS:
        raise InputError(f"{path} names the format {kind}, which cannot hold results: use .extxyz, .traj or .db")
    return kind


def write_extxyz(file: TextIO, frame: Atoms) -> None:
    """Its columns are split at spaces, and its entries share one line."""
    fitted = frame.copy()
    fitted.constraints = [item for item in frame.constraints if isinstance(item, FixAtoms | FixCartesian)]
    for name in {type(item).__name__ for item in frame.constraints if item not in fitted.constraints}:
        warn(f"extxyz cannot hold the constraint {name}, so the output lacks it; a .traj file would keep it")
    fitted.calc = frame.calc
    for name, values in frame.arrays.items():
        values = values.reshape(len(frame), -1) if values.ndim > 2 else values
        if values.dtype.kind in "OSU":
            words = [re.sub(r"\s", "_", str(value)) or "_" for value in values.ravel()]
            values = np.array(words).reshape(values.shape)
        fitted.arrays[name] = values.astype(int) if values.dtype.kind == "u" else values
    for name, value in frame.info.items():
        if isinstance(value, str):
            fitted.info[name] = " ".join(value.splitlines()).replace("\\", "\\\\")  # ASE escapes only quotes
    ase.io.write(file, fitted, format="extxyz")


def _user_data(frame: Atoms) -> dict[str, Any]:
    arrays = {name: values for name, values in frame.arrays.items() if name not in _STANDARD_ARRAYS}
    return frame.info | {name: a.tolist() if a.dtype.kind in "OSU" else a for name, a in arrays.items()}


@contextlib.contextmanager
def frame_writer(path: Path, kind: str) -> Iterator[Writer]:
    """For a format that holds results. The file is whole when the block ends, by an error too."""
    path.unlink(missing_ok=True)  # a database would be added to
    if kind == "extxyz":
        with io.TextIOWrapper(_COMPRESSORS.get(path.suffix.lower(), open)(path, "wb"), "utf-8") as file:
            yield lambda frame: write_extxyz(file, frame)
    elif kind == "traj":
        with TrajectoryWriter(str(path), "w", master=True) as trajectory:

            def write(frame: Atoms) -> None:
                stored = frame.copy()
                stored.info = _user_data(frame)
                trajectory.write(stored, **frame.calc.results)

            yield write
    else:
        database = ase.db.connect(path.absolute(), type=kind, use_lock_file=False)
        yield lambda frame: database.write(frame, data=_user_data(frame))


def write_structure(path: Path, frame: Atoms) -> None:
    """Atomically, in any format that ASE writes."""
    with replacing(path) as partial:
        _write_as(output_format(path), partial, frame)


def check_writable(path: Path, frame: Atoms) -> None:
    """A format may need a cell, say, which must come out before the work and not after it."""
    kind = output_format(path)
    with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
        try:
            _write_as(kind, Path(scratch, path.name), frame)
        except Exception as error:  # ASE's writers fail in many ways
            raise InputError(f"cannot write this structure to {path} as {kind}: {error!s:.200}") from error


def _write_as(kind: str, path: Path, frame: Atoms) -> None:
    if kind in _HOLD_RESULTS:
        with frame_writer(path, kind) as write:
            write(frame)
        return
    options: dict[str, Any] = {"masses": True} if kind == "lammps-data" else {}  # they name the elements
    compressor = _COMPRESSORS.get(path.suffix.lower())
    with tempfile.TemporaryDirectory(prefix="gpcalc-") as scratch:
        plain = Path(scratch, path.stem if compressor else path.name)
        ase.io.write(plain, frame, format=kind, **options)
        with plain.open("rb") as source, (compressor or open)(path, "wb") as target:
            shutil.copyfileobj(source, target)
