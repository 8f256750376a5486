"""Ranks that keepers have started, on any host, as the driver sees them."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from gpcalc.errors import WorkerError
from gpcalc.pool.launchers.base import RankHandle, Vitals
from gpcalc.pool.launchers.keeper import ROLES, Launch, Seat, Summons
from gpcalc.pool.launchers.network import accept
from gpcalc.protocol.channel import Channel

_LEAST_PATIENCE = 30.0  # seconds for a keeper to call; a Ray actor first has to start


class RemoteRank(RankHandle):
    def __init__(self, sockets: list[socket.socket], host: str, launch: Launch) -> None:
        super().__init__(*sockets)
        sockets[2].setblocking(False)
        self.pid, self.host = 0, host
        self.lost = self.silent = False  # whether its keeper is gone, and whether without a word
        self._line, self._timeout = Channel(sockets[2]), launch.timeout
        self._vitals, self._ending = Vitals(), ""
        self._unanswered: float | None = 0.0  # for how long; None with no question out
        self._looked = time.monotonic()
        self._line.send(launch)

    def _listen(self, patience: float, done: Callable[[], object]) -> None:
        """Keep one question out. A host that leaves it unanswered for half the timeout is out of reach."""
        deadline = time.monotonic() + patience
        try:
            if self._unanswered is None:
                self._unanswered, self._looked = 0.0, time.monotonic()
                self._line.send("vitals")
            while (message := self._line.receive_within(0 if done() else deadline - time.monotonic())) is not None:
                if isinstance(message, str):
                    self._ending = message
                    continue
                self._unanswered = None
                if isinstance(message, Vitals):
                    self._vitals = message
                else:
                    self.pid = message
        except (OSError, ValueError):
            self.lost, self._ending = True, self._ending or "was lost with the task or actor that started it"
        if self._unanswered is not None and not self.lost:
            now = time.monotonic()
            self._unanswered += min(now - self._looked, self._timeout / 5)  # the driver itself may have slept
            self._looked = now
            if self._unanswered > self._timeout / 2:
                self.lost = self.silent = True
                self._ending = f"has been out of reach for {self._unanswered:.0f} s: its host or the network is down"

    def vitals(self, patience: float = 0) -> Vitals:
        if patience:
            self._listen(0, lambda: True)  # an answer that is already here may be old
        self._listen(min(patience, self._timeout / 10), lambda: self._unanswered is None)
        return self._vitals

    def how_it_ended(self, patience: float = 0) -> str | None:
        self._listen(patience, lambda: self._ending)
        return self._ending or None


def gather_ranks(
    host: str,
    size: int,
    threads: int,
    timeout: float,
    summon: Callable[[Summons], None],
    check: Callable[[], None] = lambda: None,
) -> list[RemoteRank]:
    """Listen on the driver's address `host`, summon each rank's keeper, and have them start their ranks."""
    secret, patience = secrets.token_bytes(32), max(timeout, _LEAST_PATIENCE)
    try:
        with socket.create_server((host, 0), backlog=len(ROLES) * size) as listener, ExitStack() as on_failure:
            for rank in range(size):
                summon(Summons((host, listener.getsockname()[1]), secret, rank))
            calls = accept(listener, secret, len(ROLES) * size, patience, check)
            sockets = {(rank, role): on_failure.enter_context(connection) for connection, (rank, role, _) in calls}
            seats: dict[int, Seat] = {rank: seat for _, (rank, role, seat) in calls if role == ROLES[-1]}
            if missing := sorted(set(range(size)) - seats.keys()):
                raise WorkerError(f"ranks {missing} did not reach the driver at {host} within {patience:g} s")
            ordered, interface, ranks = [seats[r] for r in range(size)], os.environ.get("GLOO_SOCKET_IFNAME"), []
            for rank, seat in enumerate(ordered):
                launch = Launch(threads, ordered[:rank].count(seat), ordered.count(seat), interface, timeout)
                ranks.append(RemoteRank([sockets[rank, role] for role in ROLES], seat.host, launch))
            on_failure.pop_all()
    except OSError as error:
        raise WorkerError(f"cannot start ranks from {host}: {error}") from error
    return ranks
