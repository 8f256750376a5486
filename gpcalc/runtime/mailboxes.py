"""An all-to-all between processes on one Linux machine, through anonymous files in memory.

Over loopback TCP, gloo needs a millisecond and two more threads for what is here one copy in and one copy out. The
files have no name, so no other user can reach them and nothing outlives the pool.

The driver makes a `Mailbox` for each rank, and every rank inherits all of them. A mailbox has two files, its outboxes,
and a pipe for notes. One exchange goes like this:

1. A rank writes all that it sends into its own outbox:  | for rank 0 | for rank 1 | for rank 2 | ...
2. It writes a note into every rank's pipe, its own too, which says where that rank's part lies and how long it is.
   It does so even if the part is empty. It is then free to do other work.
3. To finish, it waits for the note of each rank in turn, and copies its part out of that rank's outbox.

No rank is ever told that its outbox has been read. Instead it uses its two outboxes in turn, so it overwrites the data
of exchange n when it starts exchange n + 2. By then it has finished exchange n + 1, and so has had every rank's note
for that one. A rank sends that note only after it has finished exchange n, so nobody is still reading.
"""

import os
import struct
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpcalc.errors import SAME_ORDER

MOST_RANKS = 64  # every rank holds a few descriptors for each of the others


class _Note(NamedTuple):
    """Tells a rank where its part of an exchange lies."""

    peer: int  # the rank that wrote the note, and whose outbox holds the part
    tag: int  # says which collective that rank is in
    offset: int  # bytes into the outbox
    size: int  # bytes


# A note as four 64-bit integers. A pipe delivers so short a write whole, even if many ranks write at once.
_NOTE_FORMAT = struct.Struct("qqqq")


class Mailbox(NamedTuple):
    """One rank's file descriptors."""

    even_outbox: int
    odd_outbox: int
    notes_in: int  # the end of the pipe that this rank reads
    notes_out: int  # the end that every rank writes to

    @classmethod
    def create(cls) -> "Mailbox":
        """Open the files and the pipe. The caller must close all four descriptors."""
        notes_in, notes_out = os.pipe()
        return cls(
            even_outbox=os.memfd_create("gpcalc"),
            odd_outbox=os.memfd_create("gpcalc"),
            notes_in=notes_in,
            notes_out=notes_out,
        )

    def outbox(self, exchange: int) -> int:
        """Return the outbox that holds the exchange with this number."""
        return self.even_outbox if exchange % 2 == 0 else self.odd_outbox


def mailboxes_suit(ranks: int) -> bool:
    """Say whether a pool of this many ranks on this machine should use mailboxes rather than gloo's sockets."""
    if os.environ.get("GPCALC_TRANSPORT") == "gloo":
        return False
    return 1 < ranks <= MOST_RANKS and hasattr(os, "memfd_create")


class Post:
    """One rank's end of the all-to-all. It must finish each exchange before it starts the next."""

    def __init__(self, rank: int, mailboxes: Sequence[Mailbox]) -> None:
        self._rank = rank
        self._mailboxes = mailboxes
        self._own = mailboxes[rank]
        self._exchanges = 0  # started so far
        # All ranks' notes come through one pipe, in any order, so they are sorted into a queue for each rank.
        self._unread_notes: list[deque[_Note]] = [deque() for _ in mailboxes]

    @property
    def bytes_held(self) -> int:
        """The size of this rank's outboxes. They are memory too, though no process's resident size shows them."""
        return os.fstat(self._own.even_outbox).st_size + os.fstat(self._own.odd_outbox).st_size

    def start(
        self, sent: memoryview, send_sizes: Sequence[int], received: memoryview, receive_sizes: Sequence[int], tag: int
    ) -> Callable[[], None]:
        """Start an exchange, and return the function that waits for it and finishes it.

        Args:
            sent: The bytes for rank 0, then those for rank 1, and so on.
            send_sizes: How many bytes go to each rank.
            received: Where the wait puts the bytes from rank 0, then those from rank 1, and so on.
            receive_sizes: How many bytes come from each rank.
            tag: Names this exchange. If another rank has a different one, the wait raises a RuntimeError.
        """
        self._exchanges += 1
        exchange = self._exchanges
        _transfer(os.pwritev, self._own.outbox(exchange), sent, offset=0)
        offset = 0
        for mailbox, size in zip(self._mailboxes, send_sizes, strict=True):
            os.write(mailbox.notes_out, _NOTE_FORMAT.pack(self._rank, tag, offset, size))
            offset += size

        def wait() -> None:
            filled = 0
            for peer, size in enumerate(receive_sizes):
                note = self._next_note(peer)
                if note.tag != tag or note.size != size:
                    raise RuntimeError(f"rank {peer} is in a different collective from rank {self._rank}. {SAME_ORDER}")
                outbox = self._mailboxes[peer].outbox(exchange)
                _transfer(os.preadv, outbox, received[filled : filled + size], note.offset)
                filled += size

        return wait

    def _next_note(self, peer: int) -> _Note:
        """Return the oldest unread note from `peer`, waiting for one if there is none."""
        while not self._unread_notes[peer]:
            content = os.read(self._own.notes_in, MOST_RANKS * _NOTE_FORMAT.size)
            for fields in _NOTE_FORMAT.iter_unpack(content):
                note = _Note(*fields)
                self._unread_notes[note.peer].append(note)
        return self._unread_notes[peer].popleft()


def _transfer(call: Callable[[int, list[memoryview], int], int], file: int, memory: memoryview, offset: int) -> None:
    """Copy all of `memory` to or from a file, at `offset` bytes into it. `call` is `os.pwritev` or `os.preadv`."""
    while len(memory) > 0:  # one call moves at most 2 GB
        moved = call(file, [memory], offset)
        if moved == 0:
            raise OSError("an outbox is shorter than its note says")
        memory = memory[moved:]
        offset += moved
