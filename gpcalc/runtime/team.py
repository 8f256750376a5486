"""The compute threads of one rank. Kernels release the GIL, so Python threads are enough.

The thread that calls a `Team` works too, beside its helper threads. The caller cuts its work into pieces that write to
different places, such as runs of rows from `Team.split`, and gives them to `Team.run`. That returns only when every
thread has stopped, after an error or Ctrl-C too. Kernels write through raw addresses, so a thread that ran on would
write to arrays that its caller has freed.
"""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from gpcalc.runtime.alignment import PAGE, aligned_zeros
from gpcalc.runtime.meter import Meter

Piece = TypeVar("Piece")
Result = TypeVar("Result")


class Team:
    """A fixed number of threads that share out pieces. Only one thread may call a team, and never from inside a piece.

    Args:
        size: The number of threads, including the caller's.
        meter: It gets a tick for every piece.
        thread_setup: Each helper thread calls it once, before its first piece.
    """

    def __init__(self, size: int, meter: Meter, thread_setup: Callable[[], object] | None = None) -> None:
        self.size = size
        self._meter = meter
        # An executor refuses a size of zero, but it starts no thread until it is given work.
        self._helpers = ThreadPoolExecutor(max(size - 1, 1), thread_name_prefix="gpcalc-team", initializer=thread_setup)
        self._scratch: dict[str, np.ndarray] = {}

    def scratch(self, name: str, rows: int, row_bytes: int) -> np.ndarray:
        """Return [rows, at least `row_bytes`] of uint8, such as a row for each thread. Rows start on cache lines.

        Calls with the same name share their memory. When it is new, or has had to grow, it is all zeros.
        """
        memory = self._scratch.get(name)
        if memory is None or memory.shape[1] < row_bytes:
            length = (row_bytes + row_bytes // 4) // PAGE * PAGE + PAGE  # the spare quarter saves growing it again soon
            memory = aligned_zeros(rows * length).reshape(rows, length)
            self._scratch[name] = memory
        return memory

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

    def run(self, work: Callable[[Piece], None], pieces: Sequence[Piece]) -> None:
        """Call `work(piece)` for every piece. Pieces start in order, each on the first thread that is free.

        After an error or Ctrl-C no further piece starts, and the error is raised once the running pieces have ended.
        """
        piece_numbers = itertools.count()  # `next` on it is atomic, so each number goes to one thread
        stopped = False

        def take_pieces() -> None:
            nonlocal stopped
            try:
                while not stopped and (number := next(piece_numbers)) < len(pieces):
                    work(pieces[number])
                    self._meter.tick()
            except BaseException:
                stopped = True
                raise

        helpers: list[Future] = []
        try:
            for _ in range(1, min(self.size, len(pieces))):  # no more threads than pieces
                helpers.append(self._helpers.submit(take_pieces))
            take_pieces()
            for helper in helpers:
                helper.result()  # raises the helper's error, if it had one
        except BaseException:
            stopped = True
            _wait_through_interrupts(helpers)
            raise

    def map(self, function: Callable[[int], Result], pieces: Sequence[int]) -> list[Result]:
        """Return `[function(piece) for piece in pieces]`, computed on the team's threads."""
        results = {}

        def work(piece: int) -> None:
            results[piece] = function(piece)

        self.run(work, pieces)
        return [results[piece] for piece in pieces]


def _wait_through_interrupts(helpers: Sequence[Future]) -> None:
    """Wait for the helpers, through further Ctrl-Cs too: they must be done before anyone frees their arrays."""
    for helper in helpers:
        while not helper.done():
            with contextlib.suppress(KeyboardInterrupt):
                helper.exception()  # waits like `result`, but does not raise the helper's error
