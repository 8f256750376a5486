"""D3's tables, copied into the cache from the package tad-dftd3.

A child process copies them, since importing that package would cost every rank 150 MB and two seconds.
"""

import importlib.metadata
import io
import os
import subprocess
import sys
import zipfile
from functools import cache
from typing import NamedTuple

import numpy as np

from gpcalc.errors import InputError
from gpcalc.runtime.cache import cache_folder, one_at_a_time, read_entry, write_entry

_PATIENCE = 120  # seconds


class Tables(NamedTuple):
    """By atomic number, in atomic units."""

    radii: np.ndarray
    moments: np.ndarray
    coordination: np.ndarray  # [element, reference], negative where there is none
    c6: np.ndarray  # [element, element, reference, reference]


@cache
def read_tables() -> Tables:
    """The tables from the cache, or from a child process that then fills the cache."""
    path = cache_folder("dispersion") / f"tad-dftd3-{importlib.metadata.version('tad-dftd3')}.npz"
    tables = _unpack(read_entry(path))
    if tables is not None:
        return tables
    with one_at_a_time(path.parent, _PATIENCE / 4):
        tables = _unpack(read_entry(path))  # another rank may have stored them meanwhile
        if tables is not None:
            return tables
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__], env=environment, capture_output=True, timeout=_PATIENCE
        )
        tables = _unpack(child.stdout)
        if tables is None:
            cause = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"dispersion cannot read the tables of the package tad-dftd3: {cause}")
        write_entry(path, child.stdout)
        return tables


def _unpack(content: bytes | None) -> Tables | None:
    """None if they are missing or damaged."""
    try:
        with np.load(io.BytesIO(content or b"")) as arrays:  # a zip file checks its sums
            return Tables(*(arrays[name] for name in Tables._fields))
    except (EOFError, KeyError, ValueError, OSError, NotImplementedError, zipfile.BadZipFile):
        return None


def _pack() -> bytes:
    import torch
    from tad_dftd3.data import R4R2
    from tad_dftd3.reference import Reference
    from tad_mctc.data.radii import COV_D3

    references = Reference(dtype=torch.float64)
    packed = io.BytesIO()
    tables = COV_D3(dtype=torch.float64), R4R2(dtype=torch.float64), references.cn, references.c6
    np.savez(packed, **Tables(*(table.numpy() for table in tables))._asdict())
    return packed.getvalue()


if __name__ == "__main__":
    sys.stdout.buffer.write(_pack())
