"""Runs jobs on a pool, whatever happens to its ranks."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import TypeVar

from gpcalc.catalogue.source import ModelSource
from gpcalc.errors import GPCalcError, InputError, WorkerError, warn
from gpcalc.pool.client import Client
from gpcalc.pool.close_pairs import ClosePairWarner
from gpcalc.pool.jobs import start
from gpcalc.pool.launchers.choice import launcher_for
from gpcalc.pool.report import Report
from gpcalc.pool.round import RankFailure
from gpcalc.protocol.messages import Ready
from gpcalc.protocol.settings import Settings

Result = TypeVar("Result")

_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


class Engine:
    """Holds everything that outlives a pool, starts a pool when a job needs one, and replaces one that fails.

    The calculators that `share` makes all have the same engine.

    Attributes:
        source: The model's bytes, as they were first read.
        settings: The calculator's other arguments.
        report: What the ranks have done so far.
        close_pairs: Remembers whether the user has been warned of atoms that are too close.
        ready: What the ranks said about the model, or None if no pool has started yet.
        lock: Makes threads take turns. A job holds it from its first request to its last.
    """

    def __init__(self, source: ModelSource, settings: Settings) -> None:
        members = len(source.members) or 1
        if isinstance(settings.head, list) and len(settings.head) != members:
            raise InputError(f"there are {len(settings.head)} heads for {members} model(s): give one, or one for each")
        self.source = source
        self.settings = settings
        self._launcher = launcher_for(settings, source.bytes_per_rank)
        self._client: Client | None = None
        self.report = Report(source.name)
        self.report.take_shape(self._launcher.shape)
        self.close_pairs = ClosePairWarner()
        self.ready: Ready | None = None
        self.lock = threading.RLock()
        _engines.add(self)

    def __reduce__(self) -> tuple:
        """A copy starts its own pool when it is first used."""
        return Engine, (self.source, self.settings), {"ready": self.ready}

    def run(self, attempt: Callable[[Client], Result]) -> Result:
        """Call `attempt` with the client of a live pool, and return its result.

        If a rank fails in a way that may not repeat, the pool is replaced, `attempt` is called again, and the user
        gets one warning.

        Raises:
            WorkerError: If a failure repeats too often, is sure to repeat, or the pool cannot be replaced.
        """
        with self.lock:
            failures: list[RankFailure] = []
            while True:
                try:
                    result = attempt(self._live_client(failures))
                    break
                except RankFailure as failure:
                    failures.append(failure)
                    if len(failures) >= failure.attempts:
                        raise _giving_up(failures) from None
                    self.report.restarts += 1
            if failures:
                causes = " Then ".join(failure.summary for failure in failures)
                warn(f"{causes} The pool was replaced and the step computed again; nothing was lost.")
            return result

    def start(self) -> Ready:
        """Start a pool unless one is running, and return what its ranks said about the model."""
        return self.run(lambda client: client.ready)

    def close(self) -> None:
        """Stop the pool. The next job starts a new one."""
        with self.lock:
            if self._client is not None:
                self._client.pool.close()
            self._client = None
            self._launcher.close()

    def most_atoms(self) -> int:
        """Estimate how many atoms would fit in memory, at the density of the last step."""
        atoms = sum(rank.owned for rank in self.report.ranks)
        ghosts_per_atom = sum(rank.ghosts for rank in self.report.ranks) / atoms
        edges_per_atom = sum(rank.edges for rank in self.report.ranks) / atoms
        budget = self.run(lambda client: client.budget)
        without_ghosts = budget.most_atoms(edges_per_atom, ghosts_per_atom=0)
        # Ghosts lie on a domain's surface, so their share falls with the cube root of the domain's size.
        shrinkage = (atoms / max(without_ghosts, 1)) ** (1 / 3)
        return budget.most_atoms(edges_per_atom, ghosts_per_atom * shrinkage)

    def _live_client(self, failures: list[RankFailure]) -> Client:
        """Return the running pool's client, or start a pool. `failures` are those of this job's earlier attempts."""
        if self._client is None or not self._client.pool.usable:
            try:
                self._client = start.run(self.source, self.settings, self._launcher, self.report)
            except GPCalcError as error:
                if not failures:
                    raise
                raise WorkerError(f"{failures[-1].summary} The pool cannot be replaced: {error}") from None
            self.ready = self._client.ready
        return self._client


def _giving_up(failures: list[RankFailure]) -> WorkerError:
    if len(failures) == 1:
        return WorkerError(str(failures[0]))
    return WorkerError(f"The pool failed {len(failures)} times in a row. Last, {failures[-1]}")


def _renew_locks() -> None:
    """Give every engine a new lock. In a fork, the old one may be held by a thread that no longer exists."""
    for engine in _engines:
        engine.lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_locks)
