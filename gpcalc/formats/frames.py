"""The frames of a user's file, with errors that say where it cannot be read."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from ase import Atoms

from gpcalc.errors import InputError
from gpcalc.formats import readers
from gpcalc.formats.elements import GivenElements


def frames_in(path: Path, kind: str | None = None, elements: Sequence[str] | None = None) -> Iterator[Atoms]:
    """Yield every frame. `kind` and `elements` are as --format and --elements. Results are in a frame's `calc`.

    Raises:
        InputError: A frame cannot be read. The frames before it have been yielded by then.
    """
    path.stat()  # a missing file is reported as that, not as one that cannot be parsed
    count = 0
    try:
        for atoms in readers.frames(path, kind, GivenElements.parse(elements)):
            if not len(atoms):
                raise InputError("it has no atoms")
            yield atoms
            count += 1
        if not count:
            raise InputError("it holds no structure")
    except Exception as error:  # ASE's parsers fail in many ways
        place = f"frame {count} of {path}" if count else path
        raise InputError(f"cannot read {place}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Say why a reader has stopped."""
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, KeyError):
        return f"{error} is not an element, or is missing"
    return f"its reader stops with {error!r:.200}"
