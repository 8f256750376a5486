"""The cache on disk, which holds only what can be downloaded or computed again.

It has a folder for each section, such as the models or the kernels, and a file for each entry. An entry appears whole
or not at all, so many processes can share the cache. It may be missing or read-only, and that is never an error.
"""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import platformdirs

# Only the user may write here, since the cache holds machine code that gpcalc runs.
_PRIVATE_FOLDER = 0o700
_PRIVATE_FILE = 0o600


def cache_folder(section: str) -> Path:
    """Name a section's folder, under GPCALC_CACHE or else the user's cache folder. It need not exist."""
    root = os.environ.get("GPCALC_CACHE") or platformdirs.user_cache_dir("gpcalc")
    return Path(root) / section


def make_private(folder: Path) -> None:
    """Create a section's folder and the cache's own, if they are missing, so that only this user can enter them."""
    folder.parent.mkdir(mode=_PRIVATE_FOLDER, parents=True, exist_ok=True)
    folder.mkdir(mode=_PRIVATE_FOLDER, exist_ok=True)


@contextlib.contextmanager
def one_at_a_time(folder: Path, patience: float) -> Iterator[bool]:
    """Lock a folder against other processes, and yield whether that worked within `patience` seconds.

    The lock only saves repeated work, so the caller goes on either way.
    """
    import filelock  # slow to import, and a warm cache never needs it

    with contextlib.ExitStack() as stack:
        try:
            make_private(folder)
            stack.enter_context(filelock.FileLock(folder / "lock", timeout=patience, mode=_PRIVATE_FILE))
            locked = True
        except (OSError, NotImplementedError):  # a timeout, a read-only cache, or a file system without locks
            locked = False
        yield locked


def read_entry(path: Path) -> bytes | None:
    """Return an entry's content, or None if it is missing or cannot be read."""
    try:
        return path.read_bytes()
    except OSError:
        return None


def write_entry(path: Path, content: bytes) -> bool:
    """Store `content`, and say whether that was possible.

    It is written under a name of its own and then renamed, so no other process ever reads a part of it.
    """
    partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
    try:
        make_private(path.parent)
        descriptor = os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE_FILE)
        with open(descriptor, "wb") as file:
            file.write(content)
        partial.replace(path)
    except OSError:
        return False
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
    return True
