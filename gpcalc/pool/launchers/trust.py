"""Which secret the tasks of a cluster job prove to each other. The first of these that is possible is taken:

1. One that every task was given, in GPCALC_SECRET or by the launcher. No other is then accepted.
2. One in a private file that both tasks can see. The caller names the file.
3. The job's id alone, which strangers can guess. The user is warned.

A stranger must not be able to bring about the third. So nothing that is said or fails on the network counts towards it.
A task allows it for a peer only if it has waited for that peer's file, and has never seen one. The file of a peer that
starts even later than that cannot be told from one in a folder that is not shared.
"""

import functools
import math
import re
import time
from typing import Self

from gpcalc.errors import warn
from gpcalc.pool.launchers.cluster_job import ClusterJob
from gpcalc.pool.launchers.secret_files import SecretFiles

_SHORT_WAIT = 20.0  # seconds for a peer's file, if the hosts may well share no folder
_LOOK_PAUSE = 1.0  # seconds between listings of the folders, which burden a file server


class Trust:
    """A context in which one task meets the others, within `timeout` seconds.

    A caller says with a claim which secret it will prove. The claim has the job, the caller's number, and the name of
    a file unless there is none. A task that can write no file names one of the first task's.
    """

    def __init__(self, job: ClusterJob, timeout: float) -> None:
        self._job = job
        self._timeout = timeout
        self._files = SecretFiles(job.identity)
        self._peers = range(1, job.size) if job.task == 0 else range(1)
        self._tasks_with_files: set[int] = set()  # they stay here when their files are gone
        self._readable: dict[str, bytes] = {}  # the secrets that this task has seen, by the names of their files
        self._began = time.monotonic()
        self._last_look = -math.inf
        self._look_pause = min(_LOOK_PAUSE, timeout / 10)
        self._has_warned = False

    def __enter__(self) -> Self:
        if not self._job.given_secret:
            if self._job.task == 0:
                self._files.remove_left_behind()
            self._take_note_of(self._files.leave(self._job.task))
        return self

    def __exit__(self, *_: object) -> None:
        self._files.remove_own()

    def offers(self) -> dict[str, bytes]:
        """Return the claims that a calling task may make now, each with its secret."""
        if self._job.given_secret:
            by_name = {"": self._job.given_secret}
        elif self._may_do_without_a_file(0):
            by_name = self._readable | {"": b""}
        else:
            by_name = self._readable
        return {f"{self._files.job} {self._job.task} {name}": secret for name, secret in by_name.items()}

    def secret_for(self, claim: str) -> bytes | None:
        """Return the secret that the first task demands of a caller, or None if it refuses the claim."""
        if self._job.given_secret:
            return self._job.given_secret
        match = re.fullmatch(rf"{self._files.job} (?P<task>[0-9]{{1,9}}) (?P<name>.*)", claim)
        if match is None:
            return None
        task = int(match["task"])
        if match["name"]:
            secret = self._take_note_of(match["name"])
            if secret is not None:
                self._tasks_with_files.add(task)
            return secret
        if not self._may_do_without_a_file(task):
            return None
        self._warn_once_of(task)
        return b""

    def watch(self) -> None:
        """Call this again and again. It notes the peers' files, so that one which gives up leaves no place free."""
        if self._job.given_secret or time.monotonic() - self._last_look < self._look_pause:
            return
        for name, task in self._files.names().items():
            if task in self._peers and name not in self._readable:
                self._take_note_of(name)
        self._last_look = time.monotonic()

    def _take_note_of(self, name: str) -> bytes | None:
        """Return the secret in a file, if this task can read it."""
        secret = self._files.read(name)
        task = self._files.task_of(name)
        if secret is not None and task is not None:
            self._readable[name] = secret
            self._tasks_with_files.add(task)
        return secret

    def _may_do_without_a_file(self, task: int) -> bool:
        has_waited = self._last_look - self._began >= self._wait_for_files
        return has_waited and task in self._peers and task not in self._tasks_with_files

    @functools.cached_property
    def _wait_for_files(self) -> float:
        """The seconds for which a peer's file is awaited. At least half of the timeout is left for meeting without."""
        is_expected = self._files.has_written() if self._job.one_host else self._files.has_written_to_a_server()
        return self._timeout / 2 if is_expected else min(self._timeout / 2, _SHORT_WAIT)

    def _warn_once_of(self, task: int) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"task {task} shares no folder with the first task in which a secret stays private, so it is admitted "
                "by the job's id alone. Other users can guess that id, and run code as you. Set GPCALC_SECRET to the "
                "same random text in every task, as with `export GPCALC_SECRET=$(openssl rand -hex 16)`."
            )
