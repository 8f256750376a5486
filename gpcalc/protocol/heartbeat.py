"""The pace of a busy rank's heartbeats, which is also the pace at which the driver looks at them."""

SHORTEST_PAUSE = 0.1  # seconds
_LONGEST_PAUSE = 10.0  # seconds
_PAUSES_PER_TIMEOUT = 6  # at least, so that one late heartbeat is never taken for a stall


def pause_after(elapsed: float, timeout: float) -> float:
    """Return the seconds until the next heartbeat of a request that has run for `elapsed` seconds.

    Each pause is as long as the request has lasted, so the pauses double. A short step is thus watched closely, and
    watching a long one costs the driver almost nothing.
    """
    return min(max(elapsed, SHORTEST_PAUSE), _LONGEST_PAUSE, timeout / _PAUSES_PER_TIMEOUT)


def until_next_beat(elapsed: float, timeout: float, now: float) -> float:
    """Return the seconds that a rank sleeps before its next heartbeat, given the time on its host's clock.

    Once the pauses have stopped growing, the ranks of a host beat together. Waking the driver costs several times as
    much as hearing one more rank.
    """
    pause = pause_after(elapsed, timeout)
    return pause - now % pause if elapsed > pause else pause
