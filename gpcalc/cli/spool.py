"""Count the frames of a file before working on them, without parsing it twice or holding it in memory."""

import pickle
from collections.abc import Iterable, Iterator
from typing import IO

from ase import Atoms

from gpcalc.errors import InputError


class Spool:
    """Frames that have been parsed, and wait in a temporary file for their turn.

    Iterating gives what iterating over `frames` would have given. If that ended in an `InputError`, the error is
    raised after the last good frame, so that the work on the earlier ones is still done.

    Args:
        frames: They are all read at once.
        file: An empty temporary file, open for reading and writing bytes.

    Attributes:
        count: The number of frames that could be read.
        error: Why the frame after them could not, or None if the file ended there.
    """

    def __init__(self, frames: Iterable[Atoms], file: IO[bytes]) -> None:
        self._file = file
        self.count = 0
        self.error: InputError | None = None
        try:
            for atoms in frames:
                pickle.dump(atoms, file, pickle.HIGHEST_PROTOCOL)
                self.count += 1
        except InputError as error:
            self.error = error

    def __iter__(self) -> Iterator[Atoms]:
        self._file.seek(0)
        for _ in range(self.count):
            yield pickle.load(self._file)
        if self.error is not None:
            raise self.error
