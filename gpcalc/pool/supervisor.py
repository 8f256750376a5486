"""A set of running ranks, and the loop that sees a request through or says which rank failed."""

import contextlib
import selectors
import time
import weakref
from collections.abc import Sequence

from gpcalc.errors import SAME_ORDER
from gpcalc.pool.launchers.base import Launcher, Rank
from gpcalc.pool.watch import Watch
from gpcalc.protocol.messages import Heartbeat, LookUp, Publish, Raised, Reply

_CAUSE_PATIENCE = 2.0  # how long a broken collective waits for the failure behind it to show


class RankFailure(Exception):
    def __init__(self, summary: str, details: str, attempts: int) -> None:
        """`attempts`: how many tries in all a step deserves when it fails in this way."""
        super().__init__(f"{summary}\n{details}".strip())
        self.summary, self.attempts = summary, attempts


def _stop(ranks: list[Rank], cleanup: contextlib.ExitStack) -> None:
    with cleanup:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.reap()


class Pool:
    """After anything interrupts `ask`, the ranks are out of step and the pool must be closed."""

    def __init__(self, launcher: Launcher, model_bytes: int) -> None:
        self.ranks: list[Rank] = []
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, _stop, self.ranks, cleanup)  # also when dropped, and at exit
        try:
            self.mailboxes = launcher.launch(self.ranks, cleanup, model_bytes)
        except BaseException:
            self.close()
            raise

    @property
    def usable(self) -> bool:
        return self.close.alive and not self.ranks[0].inherited

    def ask(self, requests: Sequence[object], timeout: float) -> list[Reply]:
        with selectors.DefaultSelector() as selector:
            return _Round(self.ranks, selector, timeout).run(requests)


class _Round:
    """One request to each rank, until each has replied."""

    def __init__(self, ranks: list[Rank], selector: selectors.BaseSelector, timeout: float) -> None:
        self._ranks, self._selector, self._timeout = ranks, selector, timeout
        self._watch = Watch(len(ranks), timeout)
        self._replies: dict[int, Reply] = {}
        self._store: dict[str, bytes] = {}
        self._look_ups: dict[int, str] = {}
        self._broken_link: tuple[float, RankFailure] | None = None

    def run(self, requests: Sequence[object]) -> list[Reply]:
        for index, (rank, request) in enumerate(zip(self._ranks, requests, strict=True)):
            self._selector.register(rank.channel.socket, selectors.EVENT_READ, index)
            self._selector.register(rank.log_socket, selectors.EVENT_READ, index)
            self._send(index, request)

        checked = time.monotonic()
        while len(self._replies) < len(self._ranks):
            pause = self._watch.pause() if self._broken_link is None else _CAUSE_PATIENCE / 10
            for key, _ in self._selector.select(checked + pause - time.monotonic()):
                rank = self._ranks[key.data]
                if key.fileobj is rank.channel.socket:
                    self._serve(key.data)
                elif not rank.drain_log():
                    self._selector.unregister(key.fileobj)
            if (now := time.monotonic()) - checked >= pause:
                self._watch.advance(now - checked)
                checked = now
                self._check_health()

        replies = [self._replies[index] for index in range(len(self._ranks))]
        if len({reply.signature for reply in replies}) > 1:
            raise RankFailure("the ranks ran different collectives.", SAME_ORDER, attempts=1)
        return replies

    def _send(self, index: int, message: object) -> None:
        with contextlib.suppress(OSError):  # reading will find that the rank is gone
            self._ranks[index].channel.send(message)
        self._listen(index)

    def _listen(self, index: int) -> None:
        channel = self._ranks[index].channel
        self._selector.modify(channel.socket, selectors.EVENT_READ | channel.has_unsent * selectors.EVENT_WRITE, index)

    def _serve(self, index: int) -> None:
        channel = self._ranks[index].channel
        try:
            moved = channel.bytes_moved
            channel.flush()
            while (message := channel.receive()) is not None:
                if isinstance(message, Heartbeat):
                    moved = channel.bytes_moved
                self._handle(index, message)
        except OSError:
            raise self._death(index) from None
        if channel.bytes_moved > moved:
            self._watch.progressed(index)
        self._listen(index)

    def _handle(self, index: int, message: object) -> None:
        match message:
            case Reply():
                self._replies[index] = message
            case Heartbeat():
                self._watch.heard(index, message)
                for other, reply in self._replies.items():
                    if message.collectives > reply.collectives:
                        summary = f"rank {index} waits in a collective that rank {other} never joined."
                        raise RankFailure(summary, SAME_ORDER, attempts=1)
            case Raised(in_collective=False):
                raise self._failure(index, "raised an exception", attempts=1, details=message.traceback)
            case Raised():
                failure = self._failure(index, "lost its peers", attempts=3, details=message.traceback)
                self._broken_link = self._broken_link or (time.monotonic() + _CAUSE_PATIENCE, failure)
            case Publish():
                self._store[message.key] = message.value
            case LookUp():
                self._look_ups[index] = message.key
        for asker, key in list(self._look_ups.items()):
            if key in self._store:
                del self._look_ups[asker]
                self._send(asker, Publish(key, self._store[key]))

    def _check_health(self) -> None:
        pending = set(range(len(self._ranks))) - self._replies.keys()
        for index in pending:
            if self._ranks[index].how_it_ended():
                raise self._death(index)
            if self._watch.quiet(index):
                self._watch.used_cpu(index, self._ranks[index].vitals().cpu_seconds)
        if self._broken_link:
            if time.monotonic() > self._broken_link[0]:
                raise self._broken_link[1]
            return
        for index in pending:
            if self._watch.stalled(index):
                raise self._failure(index, f"made no progress within timeout={self._timeout:g} s", attempts=2)
        if pending and self._watch.deadlocked(pending):
            summary = f"ranks {sorted(pending)} are alive, but have waited for each other for {self._timeout:g} s."
            raise RankFailure(summary, SAME_ORDER, attempts=2)

    def _death(self, index: int) -> RankFailure:
        ending = self._ranks[index].how_it_ended(patience=_CAUSE_PATIENCE) or "closed its connection"
        hint = "The system sends SIGKILL when memory runs out." if "SIGKILL" in ending else ""
        if "gloo::EnforceNotMet" in self._ranks[index].log_tail():  # gloo aborts on a message of the wrong size
            return self._failure(index, ending, attempts=1, details=SAME_ORDER)
        return self._failure(index, ending, attempts=3, details=hint)

    def _failure(self, index: int, event: str, attempts: int, details: str = "") -> RankFailure:
        rank = self._ranks[index]
        log = rank.log_tail()
        details = f"{details.strip()}\n" + (f"The end of its log:\n{log}" if log else "Its log is empty.")
        place = f" on {rank.host}" if rank.host else ""
        return RankFailure(f"rank {index} (pid {rank.pid}{place}) {event}.", details.strip(), attempts)
