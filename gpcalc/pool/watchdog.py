"""Tell a slow request from one that will never finish."""

from dataclasses import dataclass

from gpcalc.protocol.heartbeat import SHORTEST_PAUSE, pause_after
from gpcalc.protocol.messages import Heartbeat

BUSY_TIMEOUTS = 30  # for how many timeouts a rank may compute without finishing any piece of work
_LONGEST_DELAY = 1.0  # seconds; if a pause ends later than this, the driver itself was asleep
_LEAST_CPU_SECONDS = 0.05  # a few ticks of the system's clock, which is as fine as CPU time is counted

# As shares of the timeout:
_BUSY_SHARE = 0.02  # less CPU time than this is only the heartbeats' own work
_QUIET_SHARE = 0.25  # after so long without progress, a rank's CPU time is looked up
_WAITING_SHARE = 0.5  # for so long after it last said so, a rank counts as waiting
_NEARLY_STALLED_SHARE = 0.8  # after so long without any sign, the looks follow each other closely


@dataclass
class _Signs:
    """One rank's latest signs of life. Times are in seconds on the watchdog's clock."""

    progressed_at: float = 0.0  # it finished a piece of work, or moved bytes other than heartbeats
    busy_at: float = 0.0  # it used CPU time
    waiting_at: float = 0.0  # it sent a heartbeat from inside a collective
    cpu_seconds: float | None = None  # its total CPU time when that last counted
    ticks: int | None = None  # the pieces of work that its last heartbeat reported

    @property
    def worked_at(self) -> float:
        return max(self.progressed_at, self.busy_at)

    @property
    def alive_at(self) -> float:
        return max(self.progressed_at, self.busy_at, self.waiting_at)


class Watchdog:
    """Collects the ranks' signs of life during one request, and judges them.

    It has its own clock, which starts at zero and moves only by `advance`. Time in which the driver itself was
    suspended is left out, so a laptop's sleep is not taken for a stall.
    """

    def __init__(self, ranks: int, timeout: float) -> None:
        self._timeout = timeout
        self._signs = [_Signs() for _ in range(ranks)]
        self._now = 0.0

    def pause(self) -> float:
        """Return the seconds until the driver should next look at the ranks."""
        longest_silence = self._now - min(signs.alive_at for signs in self._signs)
        if longest_silence > _NEARLY_STALLED_SHARE * self._timeout:
            return SHORTEST_PAUSE
        return pause_after(self._now, self._timeout)

    def advance(self, seconds: float) -> None:
        """Move the clock on, though by little more than the pause that was planned."""
        self._now += min(seconds, self.pause() + _LONGEST_DELAY)

    def progressed(self, rank: int) -> None:
        """Note that a rank has sent or received bytes other than heartbeats."""
        self._signs[rank].progressed_at = self._now

    def heard(self, rank: int, beat: Heartbeat) -> None:
        """Note a heartbeat. It counts as progress only if the rank has finished some work since the last one."""
        signs = self._signs[rank]
        if beat.ticks != signs.ticks:
            signs.ticks = beat.ticks
            signs.progressed_at = self._now
        if beat.waiting:
            signs.waiting_at = self._now

    def used_cpu(self, rank: int, total_seconds: float) -> None:
        """Note a rank's CPU time. This shows life even while native code keeps the GIL and holds up the heartbeats."""
        signs = self._signs[rank]
        if signs.cpu_seconds is None:
            signs.cpu_seconds = total_seconds
        elif total_seconds - signs.cpu_seconds > max(_BUSY_SHARE * self._timeout, _LEAST_CPU_SECONDS):
            signs.cpu_seconds = total_seconds
            if self._now - signs.progressed_at < BUSY_TIMEOUTS * self._timeout:  # an endless loop must end too
                signs.busy_at = self._now

    def quiet(self, rank: int) -> bool:
        """Say whether a rank has shown no progress for so long that its CPU time is worth looking up."""
        return self._now - self._signs[rank].progressed_at > _QUIET_SHARE * self._timeout

    def stalled(self, rank: int) -> bool:
        """Say whether a rank has neither worked nor waited for others for a whole timeout."""
        return self._now - self._signs[rank].alive_at > self._timeout

    def deadlocked(self, pending: set[int]) -> bool:
        """Say whether no rank has worked for a whole timeout, while all `pending` ranks say that they are waiting."""
        idle_seconds = self._now - max(signs.worked_at for signs in self._signs)
        if idle_seconds <= self._timeout:
            return False
        return all(self._now - self._signs[rank].waiting_at < _WAITING_SHARE * self._timeout for rank in pending)
