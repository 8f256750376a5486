"""A large file, mapped into memory. Its pages are read when they are used, and the system may drop them again."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterator
from pathlib import Path

from gpcalc.errors import ModelError

_PIECE = 8 * 2**20  # bytes


class MappedFile:
    """The file stays open, so it may be renamed, deleted or replaced by another. Only writing into it does harm.

    Attributes:
        content: Its bytes. Read them only inside `reading`: past the end of a shortened file, the process would die.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._first_state = self._state()
        self._map = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self.content = memoryview(self._map)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Raise a `ModelError` unless the file is as it was at first, both before and after the `with` block."""
        self._check()
        try:
            yield
        finally:
            self._map.madvise(mmap.MADV_DONTNEED)  # they stay in the system's cache, but leave this process's size
        self._check()

    def _state(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _check(self) -> None:
        with contextlib.suppress(OSError):  # as on a network file system, when another host has deleted it
            if self._state() == self._first_state:
                return
        raise ModelError(
            f"{self._path} has changed since this calculator opened it, and its weights as they were then are gone. "
            "Make a new calculator to use the new ones."
        )


def reading(file: MappedFile | None) -> contextlib.AbstractContextManager:
    """`file.reading()`, or for bytes that are not mapped, a context that does nothing."""
    return contextlib.nullcontext() if file is None else file.reading()


def pieces(content: bytes | memoryview, file: MappedFile | None) -> Iterator[memoryview]:
    """Go through a view of the file, so that few of its pages are held at once."""
    for start in range(0, len(content), _PIECE):
        with reading(file):
            yield memoryview(content)[start : start + _PIECE]
