"""An all-to-all between the ranks of one Linux machine, through their mailboxes.

Over loopback TCP, gloo needs a millisecond and two more threads for what is here one copy in and one copy out. Both
halves are kernels, so a plan makes them without returning to Python. One exchange goes like this:

1. A rank writes all that it sends into its own outbox:  | for rank 0 | for rank 1 | for rank 2 | ...
2. For each rank that has a part there, it writes a note into that rank's inbox, which says where the part lies. It is
   then free to do other work.
3. To finish, it waits for the note of each rank from which it expects something, copies its part out of that rank's
   outbox, and marks the note as read.

So a rank waits only for its real neighbours. Before it overwrites its outbox, it also waits until its last notes have
been read. A whole layer lies between two exchanges, so it rarely has to.
"""

import ctypes
import mmap
import os
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from gpcalc.errors import SAME_ORDER
from gpcalc.kernels.cpu import mailboxes as kernels
from gpcalc.kernels.cpu.compiler import load_kernel
from gpcalc.kernels.cpu.launch import Kernel
from gpcalc.runtime.mailboxes import INBOX_BYTES, NOTE_BYTES, Mailbox
from gpcalc.runtime.meter import Meter


class Post:
    """One rank's end of the all-to-all. It must finish each exchange before it starts the next.

    No rank may start an exchange before all have made their posts.
    """

    def __init__(self, rank: int, mailboxes: Sequence[Mailbox], meter: Meter) -> None:
        self._own = mailboxes[rank]
        self._inboxes = [np.frombuffer(mmap.mmap(mailbox.inbox, INBOX_BYTES), np.int64) for mailbox in mailboxes]
        _make_semaphores(self._inboxes[rank])
        self._state = np.zeros(kernels.STATE_HEAD + len(mailboxes), np.int64)
        self._state[kernels.RANK] = rank
        arrays = {
            "state": self._state,
            "inboxes": np.array([inbox.ctypes.data for inbox in self._inboxes]),
            "outboxes": np.array([mailbox.outbox for mailbox in mailboxes], np.int32),
            "signs": meter.signs,
        }
        self._send = load_kernel(kernels.generate_send, "float64").bind(**arrays)
        self._receive = load_kernel(kernels.generate_receive, "float64").bind(**arrays)

    @property
    def bytes_held(self) -> int:
        """The size of this rank's outbox. It is memory too, though no process's resident size shows it."""
        return os.fstat(self._own.outbox).st_size

    def sending(self, content: Tensor, sizes: Sequence[int], tag: int) -> Kernel:
        """The kernel that starts an exchange. Call `check` after it has run.

        Args:
            content: The bytes for rank 0, then those for rank 1, and so on.
            sizes: How many bytes go to each rank.
            tag: Names the kind of exchange. It is a fault if the receiver has a different one.
        """
        return self._send.bind(content=content, parts=_parts(sizes), tag=np.array([tag]))

    def receiving(self, content: Tensor, sizes: Sequence[int], tag: int) -> Kernel:
        """The kernel that waits for the exchange, and fills `content`. The arguments are as in `sending`."""
        return self._receive.bind(content=content, parts=_parts(sizes), tag=np.array([tag]))

    def check(self) -> None:
        """Raise if an exchange has failed. The kernels only note that, and do nothing from then on."""
        fault = self._state[kernels.FAULT]
        if not fault:
            return
        rank = self._state[kernels.RANK]
        peer = self._state[kernels.FAULTY_PEER]
        if fault == kernels.Fault.OUT_OF_STEP:
            raise RuntimeError(f"rank {peer} is in a different collective from rank {rank}. {SAME_ORDER}")
        raise OSError(f"cannot copy to or from the outbox of rank {peer}: shared memory may have run out")


def _parts(sizes: Sequence[int]) -> np.ndarray:
    """[peers, 3]: each rank whose size is not zero, with the offset and the size of its bytes."""
    parts = []
    offset = 0
    for rank, size in enumerate(sizes):
        if size:
            parts.append((rank, offset, size))
        offset += size
    return np.array(parts, np.int64).reshape(len(parts), 3)


def _make_semaphores(inbox: np.ndarray) -> None:
    """Set up those of every note, lowered, and shared between processes."""
    library = ctypes.CDLL(None, use_errno=True)
    for note in range(inbox.ctypes.data, inbox.ctypes.data + INBOX_BYTES, NOTE_BYTES):
        for field in (kernels.WRITTEN, kernels.READ):
            if library.sem_init(ctypes.c_void_p(note + field * inbox.itemsize), 1, 0):
                raise OSError(ctypes.get_errno(), "cannot make a semaphore for the ranks' mailboxes")
