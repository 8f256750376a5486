"""Write a user's file so that, after a kill at any moment, it is either the old one or the whole new one."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import filelock

from gpcalc.errors import InputError


def flush_to_disk(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary name to write to, and rename that file to `path` if the block ends without an error.

    The temporary name has the same ending as `path`, because ASE chooses a format by the ending.
    """
    partial = path.with_name(f".partial-{path.name}")
    try:
        yield partial
        flush_to_disk(partial)
        partial.replace(path)
        with contextlib.suppress(OSError):  # not every file system can do this for a folder
            flush_to_disk(path.parent)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def alone(path: Path, activity: str) -> Iterator[None]:
    """Keep a second job from writing the same file. Its error says that another process is at this `activity`."""
    lock = path.with_name(f".{path.name}.lock")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(lock, timeout=0))
        except filelock.Timeout:
            raise InputError(f"another process is {activity} {path}") from None
        except NotImplementedError:
            pass  # some cluster file systems have no locks
        stack.callback(lock.unlink, missing_ok=True)
        yield
