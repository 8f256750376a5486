"""Start LAMMPS from its wheel, for the command line."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from typing import Any

from gpcalc.errors import InputError
from gpcalc.pool.launchers.environment import MPI_VARIABLES

_INSTALL = "pip install 'lammps[mpi]'"


def start_lammps(arguments: Sequence[str]) -> Any:
    """Return a new `lammps.lammps` on this process alone, with these arguments of LAMMPS's command line."""
    try:
        from lammps import lammps
    except ImportError:
        raise InputError(f"LAMMPS is not installed: {_INSTALL}") from None
    with _as_a_lone_task():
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
def _as_a_lone_task() -> Iterator[None]:
    """Within the block, MPICH starts with no launcher, no network and no other MPI library beside it."""
    with contextlib.ExitStack() as undo:
        for name in [name for name in os.environ if name.startswith(MPI_VARIABLES)]:  # Open MPI's make it abort
            undo.callback(os.environ.__setitem__, name, os.environ.pop(name))
        if "UCX_TLS" not in os.environ:  # it would listen on every interface
            os.environ["UCX_TLS"] = "self,sm"
            undo.callback(os.environ.pop, "UCX_TLS")
        if "mpi4py" not in sys.modules:  # LAMMPS would import it, though it may be built for another MPI
            sys.modules["mpi4py"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "mpi4py")
        yield
