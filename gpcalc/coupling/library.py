"""Start LAMMPS from its wheel, for the command line."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, MutableMapping, Sequence
from importlib import metadata
from typing import Any

from gpcalc.errors import InputError

_INSTALL = "pip install 'lammps[mpi]'"


def start_lammps(arguments: Sequence[str]) -> Any:
    """Return a new `lammps.lammps`, with these arguments of LAMMPS's command line."""
    try:
        from lammps import lammps
    except ImportError:
        raise InputError(f"LAMMPS is not installed: {_INSTALL}") from None
    with (
        _default(os.environ, "UCX_TLS", "self,sm"),  # or MPICH listens on every network, with nobody to talk to
        _default(sys.modules, "mpi4py", None),  # or LAMMPS imports it, though it may be built for another MPI
    ):
        try:
            _load_mpich()
            return lammps(cmdargs=list(arguments))
        except OSError as error:
            raise InputError(f"LAMMPS's library cannot be loaded ({error}): {_INSTALL}") from None


def _load_mpich() -> None:
    """The wheel needs MPICH's library, and does not look where pip puts that of the package `mpich`."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        for file in metadata.files("mpich") or ():
            if file.name in ("libmpi.so.12", "libmpi.12.dylib"):
                ctypes.CDLL(str(file.locate()), ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def _default(mapping: MutableMapping[str, Any], key: str, value: Any) -> Iterator[None]:
    """Within the block, the key has this value unless it has one already."""
    is_new = key not in mapping
    mapping.setdefault(key, value)
    try:
        yield
    finally:
        if is_new:
            del mapping[key]
