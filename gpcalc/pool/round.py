"""The loop that sees one request to each rank through, or says which rank failed and how."""

import contextlib
import selectors
import time
from collections.abc import Sequence

from gpcalc.errors import SAME_ORDER
from gpcalc.pool.launchers.base import RankHandle
from gpcalc.pool.watchdog import Watchdog
from gpcalc.protocol.messages import Heartbeat, LookUp, Publish, Raised, Reply
from gpcalc.runtime.resources import current_core

_CAUSE_PATIENCE = 2.0  # seconds to wait for the failure behind a broken connection to show
_CAUSE_PAUSE = 0.2  # seconds between looks at the ranks meanwhile

# How often a job is tried in all, by the way in which it fails.
_TRIES_AFTER_A_BUG = 1  # an exception, or ranks out of step: it would only happen again
_TRIES_AFTER_A_STALL = 2  # each try costs a whole timeout
_TRIES_AFTER_A_LOSS = 3


class RankFailure(Exception):
    """A request could not be finished. The engine tries again on a new pool, or turns this into a `WorkerError`.

    Attributes:
        summary: One sentence, without the traceback and the log.
        attempts: How many tries in all a job deserves when it fails in this way.
    """

    def __init__(self, summary: str, details: str, attempts: int) -> None:
        super().__init__(f"{summary}\n{details}".strip())
        self.summary = summary
        self.attempts = attempts


class Round:
    """One request to each rank, until each has replied.

    The sockets never block, and one selector waits for all of them. So the driver can send a large request to one
    rank, read another's log, and notice the death of a third, all on one thread. The selector
    has each rank's channel and log, with the rank's index as their data.
    """

    def __init__(self, ranks: list[RankHandle], selector: selectors.BaseSelector, timeout: float) -> None:
        self._ranks = ranks
        self._selector = selector
        self._timeout = timeout
        self._watchdog = Watchdog(len(ranks), timeout)
        self._replies: dict[int, Reply] = {}
        self._published: dict[str, bytes] = {}
        self._look_ups: dict[int, str] = {}  # the key that each rank is waiting for
        # A rank that has lost its peers is rarely the cause. Its failure is raised only if no other shows in time.
        self._broken_link: RankFailure | None = None
        self._cause_deadline = 0.0

    def run(self, requests: Sequence[object]) -> list[Reply]:
        """Send the requests, serve the sockets until every rank has replied, and look at the ranks' health between."""
        assert len(requests) == len(self._ranks)
        # The rank on the driver's own core comes last. It takes that core at once, and the others would have to wait.
        own_core = current_core()
        for index in sorted(range(len(self._ranks)), key=lambda index: own_core in self._ranks[index].cores):
            self._send(index, requests[index])

        last_look = time.monotonic()
        while len(self._replies) < len(self._ranks):
            pause = self._watchdog.pause() if self._broken_link is None else _CAUSE_PAUSE
            self._serve_sockets(patience=last_look + pause - time.monotonic())
            now = time.monotonic()
            if now - last_look >= pause:
                self._watchdog.advance(now - last_look)
                last_look = now
                self._check_health()

        replies = [self._replies[index] for index in range(len(self._ranks))]
        if len({reply.signature for reply in replies}) > 1:
            raise RankFailure("the ranks ran different collectives.", SAME_ORDER, _TRIES_AFTER_A_BUG)
        return replies

    def _serve_sockets(self, patience: float) -> None:
        """Wait up to `patience` seconds for any socket to be ready, and serve those that are."""
        for key, _ in self._selector.select(patience):
            index = key.data
            rank = self._ranks[index]
            if key.fileobj is rank.channel.socket:
                self._serve_channel(index)
            elif not rank.drain_log():
                self._selector.unregister(key.fileobj)

    def _send(self, index: int, message: object) -> None:
        with contextlib.suppress(OSError):  # reading will find that the rank is gone
            self._ranks[index].channel.send(message)
        self._update_events(index)

    def _update_events(self, index: int) -> None:
        """Have the selector wait for room to write, but only while there is something left to send."""
        channel = self._ranks[index].channel
        events = selectors.EVENT_READ
        if channel.has_unsent:
            events |= selectors.EVENT_WRITE
        self._selector.modify(channel.socket, events, data=index)

    def _serve_channel(self, index: int) -> None:
        """Send a rank what its socket has room for, and handle the messages that have arrived from it."""
        channel = self._ranks[index].channel
        bytes_before = channel.bytes_moved
        try:
            channel.flush()
            while (message := channel.receive()) is not None:
                if isinstance(message, Heartbeat):  # its bytes are no progress: a frozen job sends them too
                    bytes_before = channel.bytes_moved
                self._handle(index, message)
        except OSError:
            raise self._death(index) from None
        if channel.bytes_moved > bytes_before:
            self._watchdog.progressed(index)
        self._update_events(index)

    def _handle(self, index: int, message: object) -> None:
        match message:
            case Reply():
                self._replies[index] = message
            case Heartbeat():
                self._watchdog.heard(index, message)
                self._check_collectives(index, message)
            case Raised(in_collective=False):
                raise self._failure(index, "raised an exception", _TRIES_AFTER_A_BUG, details=message.traceback)
            case Raised(in_collective=True) if self._broken_link is None:
                failure = self._failure(index, "lost its peers", _TRIES_AFTER_A_LOSS, details=message.traceback)
                self._broken_link = failure
                self._cause_deadline = time.monotonic() + _CAUSE_PATIENCE
            case Publish():
                self._published[message.key] = message.value
                self._answer_look_ups()
            case LookUp():
                self._look_ups[index] = message.key
                self._answer_look_ups()

    def _answer_look_ups(self) -> None:
        for index, key in list(self._look_ups.items()):
            if key in self._published:
                del self._look_ups[index]
                self._send(index, Publish(key, self._published[key]))

    def _check_collectives(self, index: int, beat: Heartbeat) -> None:
        """Raise if a rank has begun more collectives than another ran in its whole job: it would wait for ever."""
        for other, reply in self._replies.items():
            if beat.collectives > reply.collectives:
                summary = f"rank {index} waits in a collective that rank {other} never joined."
                raise RankFailure(summary, SAME_ORDER, _TRIES_AFTER_A_BUG)

    def _check_health(self) -> None:
        """Raise if a rank that has not replied is dead or frozen, or if all such ranks wait for each other."""
        pending = set(range(len(self._ranks))) - self._replies.keys()
        for index in pending:
            if self._ranks[index].how_it_ended():
                raise self._death(index)
            if self._watchdog.quiet(index):
                self._watchdog.used_cpu(index, self._ranks[index].vitals().cpu_seconds)

        if self._broken_link is not None:
            if time.monotonic() > self._cause_deadline:
                raise self._broken_link
            return

        for index in pending:
            if self._watchdog.stalled(index):
                event = f"made no progress within timeout={self._timeout:g} s"
                raise self._failure(index, event, _TRIES_AFTER_A_STALL)
        if pending and self._watchdog.deadlocked(pending):
            summary = f"ranks {sorted(pending)} are alive, but have waited for each other for {self._timeout:g} s."
            raise RankFailure(summary, SAME_ORDER, _TRIES_AFTER_A_STALL)

    def _death(self, index: int) -> RankFailure:
        """Describe the end of a rank whose process or connection is gone."""
        rank = self._ranks[index]
        ending = rank.how_it_ended(patience=_CAUSE_PATIENCE) or "closed its connection"
        if "gloo::EnforceNotMet" in rank.log_tail():  # gloo aborts on a message of the wrong size
            return self._failure(index, ending, _TRIES_AFTER_A_BUG, details=SAME_ORDER)
        hint = "The system sends SIGKILL when memory runs out." if "SIGKILL" in ending else ""
        return self._failure(index, ending, _TRIES_AFTER_A_LOSS, details=hint)

    def _failure(self, index: int, event: str, attempts: int, details: str = "") -> RankFailure:
        """Make the failure "rank 1 (pid 234) `event`.", followed by the details and by the end of that rank's log."""
        rank = self._ranks[index]
        place = f" on {rank.host}" if rank.host else ""
        summary = f"rank {index} (pid {rank.pid}{place}) {event}."
        log = rank.log_tail()
        about_log = f"The end of its log:\n{log}" if log else "Its log is empty."
        return RankFailure(summary, f"{details.strip()}\n{about_log}".strip(), attempts)
