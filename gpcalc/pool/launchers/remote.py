"""Ranks that keepers have started, on any host, as the driver sees them."""

import os
import secrets
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack

from gpcalc.errors import WorkerError
from gpcalc.pool.launchers.base import RankHandle, Vitals
from gpcalc.pool.launchers.keeper import ROLES, HostCores, Introduction, Invitation, LaunchOrder
from gpcalc.pool.launchers.network import Call, accept
from gpcalc.protocol.channel import Channel

_LEAST_PATIENCE = 30.0  # seconds for a keeper to call; a Ray actor first has to start
_SECRET_BYTES = 32

# As shares of the timeout:
_OUT_OF_REACH_SHARE = 0.5  # a host that leaves a question unanswered for so long is out of reach
_LONGEST_GAP_SHARE = 0.2  # no more of the time between two looks counts, since the driver itself may have slept
_VITALS_SHARE = 0.1  # the longest wait for fresh vitals


class RemoteRank(RankHandle):
    """A rank whose process the driver can see only through its keeper.

    Attributes:
        lost: Whether its keeper is gone.
        silent: Whether the keeper went without closing its connection, which means that its host is out of reach.
    """

    def __init__(
        self, control: socket.socket, log: socket.socket, keeper: socket.socket, host: str, order: LaunchOrder
    ) -> None:
        super().__init__(control, log, keeper)
        self.pid = 0  # until the keeper has said it
        self.host = host
        self.lost = False
        self.silent = False
        keeper.setblocking(False)
        self._keeper = Channel(keeper)
        self._timeout = order.timeout
        self._vitals = Vitals()
        self._ending: str | None = None
        # One question at a time is out. The first is the order, which the keeper answers with the pid.
        self._has_answer = False
        self._unanswered_seconds = 0.0
        self._last_look = time.monotonic()
        self._keeper.send(order)

    def vitals(self, patience: float = 0) -> Vitals:
        if patience:
            self._listen(0, until=lambda: True)  # an answer that is already here may be old
        self._listen(min(patience, _VITALS_SHARE * self._timeout), until=lambda: self._has_answer)
        return self._vitals

    def how_it_ended(self, patience: float = 0) -> str | None:
        self._listen(patience, until=lambda: self._ending is not None)
        return self._ending

    def _listen(self, patience: float, until: Callable[[], bool]) -> None:
        """Ask the keeper for vitals, unless a question is still out, and read all that it has sent.

        This waits for more for up to `patience` seconds, but no longer than until `until()` holds.
        """
        deadline = time.monotonic() + patience
        try:
            if self._has_answer:
                self._ask()
            while True:
                seconds = 0 if until() else deadline - time.monotonic()
                message = self._keeper.receive_within(seconds)
                if message is None:
                    break
                self._note(message)
        except (OSError, ValueError):  # the latter comes from a socket that this side has closed
            self.lost = True
            self._ending = self._ending or "was lost with the task or actor that started it"
        if not self._has_answer and not self.lost:
            self._count_silence()

    def _ask(self) -> None:
        self._has_answer = False
        self._unanswered_seconds = 0.0
        self._last_look = time.monotonic()
        self._keeper.send("vitals")

    def _note(self, message: int | Vitals | str) -> None:
        match message:
            case int():
                self.pid = message
                self._has_answer = True
            case Vitals():
                self._vitals = message
                self._has_answer = True
            case str():
                self._ending = message

    def _count_silence(self) -> None:
        """Add up the time for which the question has been out, and give the host up if that is too long."""
        now = time.monotonic()
        self._unanswered_seconds += min(now - self._last_look, _LONGEST_GAP_SHARE * self._timeout)
        self._last_look = now
        if self._unanswered_seconds > _OUT_OF_REACH_SHARE * self._timeout:
            self.lost = True
            self.silent = True
            seconds = self._unanswered_seconds
            self._ending = f"has been out of reach for {seconds:.0f} s: its host or the network is down"


def gather_ranks(
    host: str, size: int, threads: int, timeout: float, invite: Callable[[Invitation], None], check: Callable[[], None]
) -> list[RemoteRank]:
    """Invite one keeper for each rank, wait until all have called, and have them start their ranks.

    Args:
        host: The driver's address, as the keepers can reach it.
        size: The number of ranks.
        threads: The threads of each rank.
        timeout: The calculator's timeout, in seconds.
        invite: Passes an invitation on to the keeper of the rank that it names.
        check: It is called during the wait, and raises if a keeper is known to have failed.

    Raises:
        WorkerError: If a keeper does not call in time, or the driver cannot listen.
    """
    secret = secrets.token_bytes(_SECRET_BYTES)
    patience = max(timeout, _LEAST_PATIENCE)
    call_count = len(ROLES) * size
    try:
        with socket.create_server((host, 0), backlog=call_count) as listener, ExitStack() as on_failure:
            _, port = listener.getsockname()
            for rank in range(size):
                invite(Invitation((host, port), secret, rank))
            calls = accept(listener, lambda _claim: secret, call_count, patience, check)
            for call in calls:
                on_failure.enter_context(call.connection)

            # A keeper makes its connections in turn, so one that has made the last has made them all.
            complete = {call.introduction.rank for call in calls if call.introduction.role == ROLES[-1]}
            missing = sorted(set(range(size)) - complete)
            if missing:
                raise WorkerError(f"ranks {missing} did not reach the driver at {host} within {patience:g} s")
            ranks = _launch(calls, size, threads, timeout)
            on_failure.pop_all()
    except OSError as error:
        raise WorkerError(f"cannot start ranks from {host}: {error}") from error
    return ranks


def _launch(calls: list[Call], size: int, threads: int, timeout: float) -> list[RemoteRank]:
    """Sort the keepers' connections by rank, and send each keeper its order."""
    sockets: dict[tuple[int, str], socket.socket] = {}
    cores_of: dict[int, HostCores] = {}
    for call in calls:
        caller: Introduction = call.introduction
        sockets[caller.rank, caller.role] = call.connection
        cores_of[caller.rank] = caller.host_cores

    all_cores = [cores_of[rank] for rank in range(size)]
    ranks = []
    for rank, own_cores in enumerate(all_cores):
        order = LaunchOrder(
            threads=threads,
            sharers=all_cores.count(own_cores),
            place=all_cores[:rank].count(own_cores),
            interface=os.environ.get("GLOO_SOCKET_IFNAME"),
            timeout=timeout,
        )
        handle = RemoteRank(
            control=sockets[rank, "control"],
            log=sockets[rank, "log"],
            keeper=sockets[rank, "keeper"],
            host=own_cores.host,
            order=order,
        )
        ranks.append(handle)
    return ranks
