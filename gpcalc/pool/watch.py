"""Tell a slow request from one that will never finish."""

from dataclasses import dataclass

from gpcalc.protocol.messages import Heartbeat

_LONGEST_DELAY = 1.0  # seconds; if a pause ends later than this, the driver itself was asleep
_PAUSES = 0.1, 10.0  # seconds between signs of life, and between looks at them: the least and the most
_BUSY_SHARE = 0.02  # of one core: less is the heartbeat's own work
BUSY_TIMEOUTS = 30  # how long a rank may compute without finishing any piece of work


def pause_after(elapsed: float, timeout: float) -> float:
    """Pauses double during a request, so that watching a long step costs the driver almost nothing."""
    return min(max(elapsed, _PAUSES[0]), _PAUSES[1], timeout / 10)


@dataclass
class _Signs:
    """The times, on the watch's clock, of a rank's latest signs of life."""

    traffic: float = 0.0  # bytes other than heartbeats, or a piece of work finished
    busy: float = 0.0  # CPU time used
    waiting: float = 0.0  # a heartbeat from inside a collective
    cpu_seconds: float | None = None
    ticks: int | None = None


class Watch:
    def __init__(self, ranks: int, timeout: float) -> None:
        self._timeout = timeout
        self._signs = [_Signs() for _ in range(ranks)]
        self._now = 0.0

    def pause(self) -> float:
        """Until the next look. It is short once a rank nears its timeout."""
        if any(
            self._now - max(signs.traffic, signs.busy, signs.waiting) > 0.8 * self._timeout for signs in self._signs
        ):
            return _PAUSES[0]
        return pause_after(self._now, self._timeout)

    def advance(self, seconds: float) -> None:
        self._now += min(seconds, self.pause() + _LONGEST_DELAY)

    def quiet(self, rank: int) -> bool:
        """Whether its CPU time is worth looking up."""
        return self._now - self._signs[rank].traffic > self._timeout / 4

    def progressed(self, rank: int) -> None:
        self._signs[rank].traffic = self._now

    def heard(self, rank: int, beat: Heartbeat) -> None:
        signs = self._signs[rank]
        if beat.ticks != signs.ticks:
            signs.ticks, signs.traffic = beat.ticks, self._now
        if beat.waiting:
            signs.waiting = self._now

    def used_cpu(self, rank: int, total_seconds: float) -> None:
        """This also sees a rank whose heartbeat is held up by native code that keeps the GIL."""
        signs = self._signs[rank]
        if signs.cpu_seconds is None:
            signs.cpu_seconds = total_seconds
        elif total_seconds - signs.cpu_seconds > max(_BUSY_SHARE * self._timeout, 0.05):
            signs.cpu_seconds = total_seconds
            if self._now - signs.traffic < BUSY_TIMEOUTS * self._timeout:
                signs.busy = self._now

    def stalled(self, rank: int) -> bool:
        """Neither working nor waiting for others."""
        signs = self._signs[rank]
        return self._now - max(signs.traffic, signs.busy, signs.waiting) > self._timeout

    def deadlocked(self, pending: set[int]) -> bool:
        """Nobody has worked for a whole timeout, and all who are left say that they are waiting."""
        idle = self._now - max(max(signs.traffic, signs.busy) for signs in self._signs)
        return idle > self._timeout and all(self._now - self._signs[r].waiting < self._timeout / 2 for r in pending)
