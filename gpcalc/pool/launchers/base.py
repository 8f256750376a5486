"""What a pool needs of a rank and of a launcher, wherever the rank runs."""

import socket
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from gpcalc.pool.launchers.forks import ForkSafe
from gpcalc.protocol.channel import Channel
from gpcalc.runtime.mailboxes import Mailbox

_LOG_KEPT = 8000  # bytes, from the end
_LOG_READ = 2**20  # bytes at a time


class Vitals(NamedTuple):
    """What the operating system says about a rank."""

    cpu_seconds: float = 0.0
    resident_memory: int = 0  # bytes
    available_memory: int = 0  # bytes, on its host


class RankHandle(ForkSafe):
    """The driver's hold on one rank. A subclass knows how to reach the rank's process.

    Attributes:
        channel: Carries the requests and replies. It never blocks.
        log_socket: Receives all that the rank prints.
        pid: The id of the rank's process, on its own host.
        host: That host's name. It is empty for a child of the driver.
        cores: The cores of the driver's host to which the rank is pinned, if any.
    """

    pid: int
    host = ""
    cores: Sequence[int] = ()

    def __init__(self, control: socket.socket, log: socket.socket, *other_sockets: socket.socket) -> None:
        super().__init__(control, log, *other_sockets)
        control.setblocking(False)
        log.setblocking(False)
        self.channel = Channel(control)
        self.log_socket = log
        self._log = b""

    def drain_log(self) -> bool:
        """Read some of what the rank has printed, so that it never blocks on a print. Say whether more may come."""
        try:
            chunk = self.log_socket.recv(_LOG_READ)
        except BlockingIOError:
            return True
        except OSError:
            return False
        self._log = (self._log + chunk)[-_LOG_KEPT:]
        return len(chunk) > 0

    def log_tail(self) -> str:
        """Return the last lines that the rank has printed."""
        self.drain_log()
        lines = self._log.decode(errors="replace").strip().splitlines()
        return "\n".join(line for line in lines if not line.startswith("Extension modules:"))  # a crash lists them all

    def vitals(self, patience: float = 0) -> Vitals:
        """Return the rank's vitals. Another host's may be out of date, unless new ones come in `patience` seconds."""
        raise NotImplementedError

    def how_it_ended(self, patience: float = 0) -> str | None:
        """Return words such as "was killed by SIGKILL", or None if the rank still runs after `patience` seconds."""
        raise NotImplementedError

    def kill(self) -> None:
        """End the rank at once. It holds no files or named shared memory, so there is nothing to shut down gently."""
        self.close_sockets()

    def reap(self) -> None:
        """Wait for a killed rank to be gone, if it is a child of this process."""


class PoolShape(NamedTuple):
    """How many ranks a pool has, and what each computes on."""

    devices: tuple[str, ...]  # one for each rank, as torch names them on its host
    threads: int  # of each rank


class Launcher:
    """Starts the pools of one calculator. All of them have the same shape, so a replacement gives the same bits."""

    shape: PoolShape | None = None  # known at the latest once `launch` has returned

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        """Start the ranks of one pool.

        Args:
            ranks: Each rank is appended as it starts, so that the pool can kill it even if a later one fails.
            cleanup: What is pushed here runs when the pool closes, after the ranks are killed.
            model_bytes: The size of the model that each rank will load.

        Returns:
            One mailbox for each rank if they can exchange through shared memory, and otherwise none.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Give back what outlives a pool. The user has closed the calculator, though it may be used again."""
