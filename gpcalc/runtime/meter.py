"""Where a rank's time goes, and the signs of progress that its heartbeat carries to the driver."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

# The names under which time is booked, in the order of a report's columns.
PHASES = ("neighbours", "kernels", "dense", "dispersion", "exchange", "waiting")
COLUMNS = (*PHASES, "other")

# The signs of progress, as places in an array that native code writes too.
TICKS = 0  # goes up whenever a piece of work is finished
WAITING = 1  # whether the rank is waiting for other ranks at this moment
SIGNS = 2


class Meter:
    """One rank's counters. The driver reads them to make its report, and to tell a slow rank from one that is stuck."""

    def __init__(self) -> None:
        # Of the current request:
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by phase
        self.bytes_sent = 0
        self.collectives = 0  # how many have been started

        self.signs = np.zeros(SIGNS, np.int64)

    def tick(self) -> None:
        """Note that a piece of work is finished."""
        self.signs[TICKS] += 1

    def reset(self) -> None:
        """Start the counts of a new request."""
        self.seconds.clear()
        self.bytes_sent = 0
        self.collectives = 0

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Book the time of a block under `name`, less any time that phases inside the block have booked."""
        started = time.perf_counter()
        booked_before = sum(self.seconds.values())
        self.signs[WAITING] = name == "waiting"
        try:
            yield
        finally:
            self.signs[WAITING] = False
            booked_inside = sum(self.seconds.values()) - booked_before
            self.seconds[name] += time.perf_counter() - started - booked_inside
            self.tick()


def peak_memory() -> int:
    """Return the largest resident size that this process has had, in bytes."""
    # On Linux, getrusage would also count the parent's peak from before exec. The line reads "VmHWM:  1234 kB".
    try:
        status = Path("/proc/self/status").read_text()
        kilobytes = status.split("VmHWM:")[1].split()[0]
        return 1024 * int(kilobytes)
    except (OSError, IndexError):
        bytes_per_unit = 1 if sys.platform == "darwin" else 1024
        return bytes_per_unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
