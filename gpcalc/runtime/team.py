"""The compute threads of one rank. Kernels release the GIL, so Python threads are enough.

A `Team` has one `Member` for each thread. The first belongs to the thread that calls the team, which works too, and the
others to helper threads. The caller cuts its work into pieces, usually runs of rows from `Team.split`, and gives it to
one of two methods:

- `Team.run` is for pieces that write to different places, so that their order does not matter.
- `Team.run_and_commit` is for pieces that add to one array. Floating-point sums depend on their order, so each piece
  first sums into private memory, called a parcel. Parcels are then committed, which means added to the shared array,
  strictly in the order of the pieces. The result has the same bits however the threads are scheduled.

Both return only when every thread has stopped, after an error or Ctrl-C too. Kernels write through raw addresses, so a
thread that ran on would write to arrays that its caller has freed.
"""

import contextlib
import itertools
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from gpcalc.runtime.alignment import aligned_zeros
from gpcalc.runtime.meter import Meter

Piece = TypeVar("Piece")
Result = TypeVar("Result")

_PARCELS_PER_THREAD = 2  # so a thread can start its next piece while its last parcel waits for its turn


class _Buffer(NamedTuple):
    array: np.ndarray
    address: int  # kept, because NumPy is slow to give it


class Scratch:
    """Named buffers of bytes, which are kept from piece to piece and grow as needed."""

    def __init__(self) -> None:
        self._buffers: dict[str, _Buffer] = {}

    def __call__(self, name: str, size: int) -> int:
        """Return the address of the buffer `name`, which then has at least `size` bytes.

        A buffer that is new, or that has had to grow, is all zeros. Otherwise it holds what was last written to it.
        """
        buffer = self._buffers.get(name)
        if buffer is None or len(buffer.array) < size:
            memory = aligned_zeros(size + size // 4)  # the spare quarter saves growing it again soon
            buffer = _Buffer(array=memory, address=memory.ctypes.data)
            self._buffers[name] = buffer
        return buffer.address

    def array(self, name: str) -> np.ndarray:
        """Return the whole of a buffer that exists already, as uint8."""
        return self._buffers[name].array


class Member:
    """One thread's scratch memory and clock."""

    def __init__(self) -> None:
        self.scratch = Scratch()
        self.seconds: defaultdict[str, float] = defaultdict(float)  # by phase, until the team collects them
        self._last_lap = 0.0

    def start_clock(self) -> None:
        """Begin the first lap."""
        self._last_lap = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Book the time since the last lap under `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last_lap
        self._last_lap = now


class Team:
    """A fixed number of threads that share out pieces. Only one thread may call a team, and never from inside a piece.

    Args:
        size: The number of threads, including the caller's.
        meter: It gets a tick for every piece, and the threads' mean time in each phase.
        thread_setup: Each helper thread calls it once, before its first piece.
    """

    def __init__(self, size: int, meter: Meter, thread_setup: Callable[[], object] | None = None) -> None:
        self.size = size
        self._meter = meter
        self._members = [Member() for _ in range(size)]
        # An executor refuses a size of zero, but it starts no thread until it is given work.
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="gpcalc-team", initializer=thread_setup)
        self._clean_parcels: list[Scratch] = []

    def split(self, rows: range, grain: int, longest: int) -> list[range]:
        """Cut `rows` into runs of at most `longest` rows, to be used as pieces.

        Long runs have less overhead, but a long run at the end would leave the other threads idle. So each run takes
        half of one thread's share of the rows that are left, rounded down to a multiple of `grain`, and at least one
        grain. The runs shorten towards the end, and the threads finish together.
        """
        runs = []
        start = rows.start
        while start < rows.stop:
            left = rows.stop - start
            if self.size == 1:
                length = longest
            else:
                half_share = left // (2 * self.size)
                length = half_share // grain * grain
            length = min(max(length, grain), longest, left)
            runs.append(range(start, start + length))
            start += length
        return runs

    def run(
        self, work: Callable[[Member, Piece], None], pieces: Sequence[Piece], abandon: Callable[[], None] | None = None
    ) -> None:
        """Call `work(member, piece)` for every piece. Pieces start in order, each on the first thread that is free.

        After an error or Ctrl-C no further piece starts, and the error is raised once the running pieces have ended.
        If pieces wait for each other, `abandon` must wake them. It is called after an error, perhaps more than once.
        """
        piece_numbers = itertools.count()  # `next` on it is atomic, so each number goes to one thread
        stopped = False

        def stop() -> None:
            nonlocal stopped
            stopped = True
            if abandon is not None:
                abandon()

        def take_pieces(member: Member) -> None:
            member.start_clock()
            while not stopped:
                number = next(piece_numbers)
                if number >= len(pieces):
                    return
                work(member, pieces[number])
                self._meter.ticks += 1

        def take_pieces_as_helper(member: Member) -> None:
            try:
                take_pieces(member)
            except BaseException:
                stop()
                raise

        helpers: list[Future] = []
        try:
            for member in self._members[1 : len(pieces)]:  # no more threads than pieces
                helpers.append(self._helpers.submit(take_pieces_as_helper, member))
            take_pieces(self._members[0])
            for helper in helpers:
                helper.result()  # raises the helper's error, if it had one
        except BaseException:
            stop()
            _wait_through_interrupts(helpers)
            raise
        self._collect_times()

    def _collect_times(self) -> None:
        """Move the members' times to the meter. Their mean, unlike their sum, adds up to the time on the clock."""
        for member in self._members:
            for phase, seconds in member.seconds.items():
                self._meter.seconds[phase] += seconds / self.size
            member.seconds.clear()

    def map(self, function: Callable[[int], Result], pieces: Sequence[int]) -> list[Result]:
        """Return `[function(piece) for piece in pieces]`, computed on the team's threads."""
        results = {}

        def work(_member: Member, piece: int) -> None:
            results[piece] = function(piece)

        self.run(work, pieces)
        return [results[piece] for piece in pieces]

    def run_and_commit(
        self, work: Callable[[Member, Piece, Scratch], None], commit: Callable[[Scratch], None], pieces: Sequence[Piece]
    ) -> None:
        """Call `work(member, piece, parcel)` for every piece, and then `commit(parcel)` in the order of the pieces.

        Pieces run side by side, but commits run one at a time. Parcels are used again by later pieces and calls, so
        `commit` must leave its parcel as `work` expects to find it.
        """
        # After an error, parcels may hold sums that no commit has cleared. So they are taken from the team here, and
        # given back only if all ends well.
        parcels = self._clean_parcels or [Scratch() for _ in range(_PARCELS_PER_THREAD * self.size)]
        self._clean_parcels = []
        ring = _ParcelRing(parcels, commit)

        def fill_and_hand_in(member: Member, number: int) -> None:
            parcel = ring.take(number)
            if parcel is None:
                return
            work(member, pieces[number], parcel)
            ring.hand_in(number)
            member.lap("kernels")

        self.run(fill_and_hand_in, range(len(pieces)), abandon=ring.abandon)
        self._clean_parcels = parcels


class _ParcelRing:
    """Lends parcels to numbered pieces, and commits them in the order of those numbers.

    With n parcels, piece j uses parcel j % n, so it cannot begin before piece j − n has been committed.

    No thread waits for its turn to commit. One that finishes early only marks its parcel as filled, and goes on to
    another piece. The thread that ends the oldest open piece commits that parcel and all filled ones that follow it.
    With four parcels, for example:

        piece    0          1          2        3       4       5        6
        state    committed  committed  running  filled  filled  running  waits for parcel 2

    Here the thread of piece 2 will commit pieces 2, 3 and 4. Only one piece is the oldest, so commits never overlap.
    """

    def __init__(self, parcels: list[Scratch], commit: Callable[[Scratch], None]) -> None:
        self._parcels = parcels
        self._commit = commit
        self._changed = threading.Condition()  # it guards the three values below
        self._committed = 0  # the count of committed pieces, and so the number of the oldest open one
        self._filled: set[int] = set()
        self._abandoned = False

    def _parcel_of(self, number: int) -> Scratch:
        return self._parcels[number % len(self._parcels)]

    def take(self, number: int) -> Scratch | None:
        """Wait until a piece's parcel is free, and return it. Return None if the work has been abandoned."""
        with self._changed:
            while number >= self._committed + len(self._parcels) and not self._abandoned:
                self._changed.wait()
            if self._abandoned:
                return None
        return self._parcel_of(number)

    def hand_in(self, number: int) -> None:
        """Mark a piece's parcel as filled. If its turn has come, commit it and the filled ones that follow it."""
        with self._changed:
            self._filled.add(number)
            is_due = number == self._committed
        while is_due:
            self._commit(self._parcel_of(number))  # without the lock, so that other threads can go on
            number += 1
            with self._changed:
                self._committed = number
                is_due = number in self._filled
                self._changed.notify_all()

    def abandon(self) -> None:
        """Wake every piece that waits for a parcel, because the commit that would free it may never come."""
        with self._changed:
            self._abandoned = True
            self._changed.notify_all()


def _wait_through_interrupts(helpers: Sequence[Future]) -> None:
    """Wait for the helpers, through further Ctrl-Cs too: they must be done before anyone frees their arrays."""
    for helper in helpers:
        while not helper.done():
            with contextlib.suppress(KeyboardInterrupt):
                helper.exception()  # waits like `result`, but does not raise the helper's error
