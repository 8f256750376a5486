"""What the supervisor needs of a rank and of a launcher, wherever the rank runs."""

import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from gpcalc.protocol.channel import Channel
from gpcalc.runtime.mailboxes import Mailbox

_LOG_KEPT = 8000  # bytes


class Vitals(NamedTuple):
    cpu_seconds: float = 0.0
    resident_memory: int = 0
    available_memory: int = 0  # on its host


class Holder:
    """Holds sockets or a process that a fork of this process must leave alone."""

    def __init__(self, *sockets: socket.socket) -> None:
        self._sockets, self.inherited = sockets, False
        _holders.add(self)

    def close_sockets(self) -> None:
        for connection in self._sockets:
            connection.close()

    def disown(self) -> None:
        self.inherited = True
        self.close_sockets()


def _disown_everything() -> None:
    for holder in _holders:
        holder.disown()


_holders: weakref.WeakSet[Holder] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_everything)


class RankHandle(Holder):
    pid: int
    host = ""  # empty for a child of the driver

    def __init__(self, control: socket.socket, log: socket.socket, *others: socket.socket) -> None:
        super().__init__(control, log, *others)
        control.setblocking(False)
        log.setblocking(False)
        self.channel, self.log_socket, self._log = Channel(control), log, b""

    def drain_log(self) -> bool:
        """Read some of what the rank has printed, and say whether more may come."""
        try:
            chunk = self.log_socket.recv(1 << 20)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        self._log = (self._log + chunk)[-_LOG_KEPT:]
        return bool(chunk)

    def log_tail(self) -> str:
        self.drain_log()
        lines = self._log.decode(errors="replace").strip().splitlines()
        return "\n".join(line for line in lines if not line.startswith("Extension modules:"))  # a crash lists them all

    def vitals(self, patience: float = 0) -> Vitals:
        """From another host they may be out of date, unless new ones arrive within `patience` seconds."""
        raise NotImplementedError

    def how_it_ended(self, patience: float = 0) -> str | None:
        """None while it runs."""
        raise NotImplementedError

    def kill(self) -> None:
        """A rank holds no files or shared memory, so there is nothing to shut down gracefully."""
        self.close_sockets()

    def reap(self) -> None:
        pass


class PoolShape(NamedTuple):
    devices: tuple[str, ...]  # one for each rank, as torch names them on its host
    threads: int


class Launcher:
    """It serves one calculator. Every pool that it starts has the same shape, so a replacement gives the same bits."""

    shape: PoolShape | None = None  # known at the latest once `launch` has returned

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        """Append started ranks to `ranks`. `cleanup` runs when the pool closes, after the ranks are killed."""
        raise NotImplementedError

    def close(self) -> None:
        """The user has closed the calculator, though it may be used again."""
