"""Files that only the user can read, in which the tasks of a cluster job leave random secrets while they meet.

Every file has one writer and a name that nobody can foresee. So tasks and jobs never race for a file, even on NFS, and
a stranger cannot take a name first. A file that is not the user's own, or that others can read, counts as absent.
"""

import contextlib
import hashlib
import os
import re
import secrets
import stat
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

_NAME = re.compile(r"\.gpcalc-(?P<job>[0-9a-f]{16})-(?P<task>[0-9]{1,9})-[0-9a-f]{16}")
_SECRET_BYTES = 32
_PRIVATE = 0o600
_LEFT_BEHIND_SECONDS = 24 * 3600  # no meeting lasts so long, so an older file is that of a task that was killed
_SHARED_FILE_SYSTEMS = ("nfs", "lustre", "gpfs", "beegfs", "ceph", "cifs", "smb", "panfs", "wekafs", "dvs")


class SecretFiles:
    """One task's view of its job's files. Any one of the folders will do, if it is shared and some task can write it.

    Attributes:
        job: The part of the files' names that stands for the job.
    """

    def __init__(self, identity: str) -> None:
        self.job = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self._folders = _folders()
        self._written: list[Path] = []

    def leave(self, task: int) -> str:
        """Write a new secret into every folder that can keep it private, and return the name of the files."""
        name = f".gpcalc-{self.job}-{task}-{secrets.token_hex(8)}"
        content = name.encode() + secrets.token_bytes(_SECRET_BYTES)
        for folder in self._folders:
            with contextlib.suppress(OSError):  # the folder may be missing, read-only or full
                self._write(folder / name, content)
        return name

    def _write(self, path: Path, content: bytes) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE), "wb") as file:
            self._written.append(path)
            if _is_private(os.fstat(file.fileno())):  # some file systems ignore the mode, or change the owner
                file.write(content)

    def remove_own(self) -> None:
        for path in self._written:
            with contextlib.suppress(OSError):
                path.unlink()

    def remove_left_behind(self) -> None:
        """Remove the old files of all of the user's jobs."""
        for path in self._listed():
            with contextlib.suppress(OSError):
                if _secret_in(path) and time.time() - path.stat().st_mtime > _LEFT_BEHIND_SECONDS:
                    path.unlink()

    def task_of(self, name: str) -> int | None:
        """Return the task that a name stands for, or None if no file of this job can have it."""
        match = _NAME.fullmatch(name)
        return int(match["task"]) if match and match["job"] == self.job else None

    def read(self, name: str) -> bytes | None:
        """Return the secret of this job that has a name, if it is in sight. The name may come from a stranger."""
        if self.task_of(name) is None:
            return None
        return next(filter(None, (_secret_in(folder / name) for folder in self._folders)), None)

    def names(self) -> dict[str, int]:
        """Return the task for each name of this job in the folders. Only `read` tells whether a file is genuine."""
        tasks = {path.name: self.task_of(path.name) for path in self._listed()}
        return {name: task for name, task in tasks.items() if task is not None}

    def has_written(self) -> bool:
        return any(map(_secret_in, self._written))

    def has_written_to_a_server(self) -> bool:
        """Say whether one of this task's files is on a kind of file system that hosts usually share."""
        kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
        for path in filter(_secret_in, self._written):
            kind = next((kinds[folder] for folder in path.parents if folder in kinds), "")
            if kind.startswith(_SHARED_FILE_SYSTEMS):
                return True
        return False

    def _listed(self) -> Iterator[Path]:
        for folder in self._folders:
            with contextlib.suppress(OSError):
                yield from (folder / name for name in os.listdir(folder) if _NAME.fullmatch(name))


def _folders() -> list[Path]:
    """Return the home folder, the working one and the temporary one, as far as this process has them."""
    folders = []
    for find in (Path.home, Path.cwd, tempfile.gettempdir):
        with contextlib.suppress(OSError, RuntimeError):
            folders.append(Path(find()).resolve())
    return list(dict.fromkeys(folders))


def _is_private(status: os.stat_result) -> bool:
    is_open_to_others = status.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid() and not is_open_to_others


def _secret_in(path: Path) -> bytes | None:
    """Return the secret in a whole, private file.

    The file must begin with its own name. In a folder that others can write, they could otherwise give that name to
    some private file of the user's whose content they know.
    """
    name = path.name.encode()
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            content = file.read(len(name) + _SECRET_BYTES) if _is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    secret = content.removeprefix(name)
    return secret if content.startswith(name) and len(secret) == _SECRET_BYTES else None
