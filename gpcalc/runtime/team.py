"""The compute threads of one rank. Kernels release the GIL, so Python threads are enough."""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np
from numpy.typing import DTypeLike

from gpcalc.runtime.meter import Meter

Job = TypeVar("Job")
Result = TypeVar("Result")

CACHE_LINE = 64  # bytes


def aligned_zeros(count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """They start on a cache line: a vector load across two lines costs double."""
    size = count * np.dtype(dtype).itemsize
    raw = np.zeros(size + CACHE_LINE, np.uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + size].view(dtype)


def aligned(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """A flat copy that starts on a cache line."""
    copy = aligned_zeros(values.size, dtype)
    copy[:] = values.ravel()
    return copy


class Scratch:
    """Named buffers that grow as needed."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[np.ndarray, int]] = {}

    def __call__(self, name: str, size: int) -> int:
        """The address of at least `size` bytes, zero when new."""
        if name not in self._buffers or len(self.array(name)) < size:
            memory = aligned_zeros(size + size // 4)
            self._buffers[name] = memory, memory.ctypes.data
        return self._buffers[name][1]

    def array(self, name: str) -> np.ndarray:
        return self._buffers[name][0]


class Member:
    """One thread's scratch memory and clock."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self.seconds: defaultdict[str, float] = defaultdict(float)
        self._last = 0.0

    def start_clock(self) -> None:
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Book the time since the last lap under `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now


class Team:
    def __init__(self, size: int, meter: Meter, thread_setup: Callable[[], object] | None = None) -> None:
        self.size = size
        self._meter = meter
        self._members = [Member() for _ in range(size)]
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), "gpcalc-team", thread_setup)
        self._clean_parcels: list[Scratch] = []

    def split(self, rows: range, grain: int, longest: int) -> list[range]:
        """Runs of whole grains that shorten towards the end, so that the threads finish together."""
        runs, start = [], rows.start
        while start < rows.stop:
            share = (rows.stop - start) // (2 * self.size * grain) * grain if self.size > 1 else longest
            runs.append(range(start, min(start + min(max(share, grain), longest), rows.stop)))
            start = runs[-1].stop
        return runs

    def run(
        self, work: Callable[[Member, Job], None], jobs: Sequence[Job], abandon: Callable[[], None] = lambda: None
    ) -> None:
        """Call `work(member, job)` for every job. Jobs start in order, each on the first free thread.

        After an error or Ctrl-C no further job starts, and `abandon` must release any job that waits for another.
        """
        claims, stopped = itertools.count(), False
        helpers: list[Future] = []

        def stop() -> None:
            nonlocal stopped
            stopped = True
            abandon()

        def serve(member: Member) -> None:
            member.start_clock()
            while not stopped and (claim := next(claims)) < len(jobs):
                work(member, jobs[claim])
                self._meter.ticks += 1

        def assist(member: Member) -> None:
            try:
                serve(member)
            except BaseException:
                stop()
                raise

        try:
            for member in self._members[1 : len(jobs)]:
                helpers.append(self._helpers.submit(assist, member))
            serve(self._members[0])
            for helper in helpers:
                helper.result()
        except BaseException:
            stop()
            _outlast(helpers)
            raise
        for member in self._members:
            for phase, seconds in member.seconds.items():
                self._meter.seconds[phase] += seconds / self.size
            member.seconds.clear()

    def map(self, function: Callable[[int], Result], jobs: Sequence[int]) -> list[Result]:
        results = {}
        self.run(lambda _, job: results.update({job: function(job)}), jobs)
        return [results[job] for job in jobs]

    def run_and_commit(
        self, work: Callable[[Member, Job, Scratch], None], commit: Callable[[Scratch], None], jobs: Sequence[Job]
    ) -> None:
        """Each job fills a parcel. Parcels are committed one at a time and in the jobs' order, whatever the timing.

        A thread that finishes early leaves its parcel to whoever commits the one before, and goes on.
        """
        # Only a commit clears a parcel, so they are kept for the next call only if this one ends well.
        parcels = self._clean_parcels or [Scratch() for _ in range(2 * self.size)]
        self._clean_parcels = []
        changed = threading.Condition()
        filled: set[int] = set()
        committed, failed = 0, False

        def fill(member: Member, position: int) -> None:
            nonlocal committed
            with changed:
                changed.wait_for(lambda: failed or position < committed + len(parcels))
            if failed:
                return
            work(member, jobs[position], parcels[position % len(parcels)])
            with changed:
                filled.add(position)
                due = position == committed
            while due:
                commit(parcels[committed % len(parcels)])
                with changed:
                    committed += 1
                    due = committed in filled
                    changed.notify_all()
            member.lap("kernels")

        def abandon() -> None:
            nonlocal failed
            with changed:
                failed = True
                changed.notify_all()

        self.run(fill, range(len(jobs)), abandon)
        self._clean_parcels = parcels


def _outlast(helpers: Sequence[Future]) -> None:
    """Wait, through further Ctrl-Cs too: the threads must be done before anyone frees their arrays."""
    for helper in helpers:
        while not helper.done():
            with contextlib.suppress(KeyboardInterrupt):
                helper.exception()
