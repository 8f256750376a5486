"""The two halves of an all-to-all through mailboxes, as kernels that a plan can call. `transport/post.py` explains it.

Neither has rows: each is launched once. A *peer* is a rank to which something goes, or from which something comes.
"""

import enum

from gpcalc.kernels.cpu.builder import Function, Pointer, Value, Variable
from gpcalc.kernels.cpu.system import nanoseconds
from gpcalc.kernels.cpu.target import Target
from gpcalc.runtime.mailboxes import NOTE_BYTES, SEMAPHORE_BYTES
from gpcalc.runtime.meter import SIGNS, WAITING

# A note, in 64-bit integers: two semaphores, and then what it says.
WRITTEN = 0  # the sender raises this one, and the receiver lowers it
READ = SEMAPHORE_BYTES // 8  # the receiver raises this one, and the sender lowers it
_EXCHANGE, _TAG, _OFFSET, _SIZE = range(2 * READ, 2 * READ + 4)

# A rank's own state, in 64-bit integers. A flag for each rank follows: whether it may still be reading the outbox.
RANK, EXCHANGES, FAULT, FAULTY_PEER = range(4)
STATE_HEAD = 4

_SPIN_NANOSECONDS = 200_000  # before a rank goes to sleep; waking it again would cost a fair part of that


class Fault(enum.IntEnum):
    NONE = 0
    OUT_OF_STEP = 1
    CANNOT_COPY = 2


class _Post:
    """The arguments that both kernels have."""

    def __init__(self, code: Function) -> None:
        self._code = code
        self.ranks = code.size("ranks")
        self.state = code.array("state", "state_size", dtype="int64")
        self._inboxes = code.array("inboxes", "ranks", dtype="int64")  # the address of each rank's notes
        self._outboxes = code.array("outboxes", "ranks", dtype="int32")  # file descriptors
        self._signs = code.array("signs", SIGNS, dtype="int64")  # the meter's
        self.tag = code.array("tag", 1, dtype="int64").load(0)
        self.parts = code.array("parts", "peers", 3, dtype="int64")  # a peer, and the offset and size of its bytes
        self.peer_count = code.size("peers")
        self.byte_count = code.size("bytes")
        self.content = code.array("content", "bytes", dtype="uint8")
        self.rank = self.state.load(RANK)

    def note(self, sender: Value, receiver: Value) -> Pointer:
        inbox = self._code.pointer_at(self._inboxes.load(receiver), "i64")
        return inbox + sender * (NOTE_BYTES // 8)

    def is_sound(self) -> Value:
        return self.state.load(FAULT).equals(Fault.NONE.value)

    def fail(self, fault: Fault, peer: Value) -> None:
        self.state.store(FAULT, self._code.constant(fault.value, "i64"))
        self.state.store(FAULTY_PEER, peer)

    def lower(self, semaphore: Pointer) -> None:
        """Wait for a semaphore: at first by spinning, and then asleep."""
        code = self._code
        failed = Variable(code.call_library("sem_trywait", "i32", semaphore))
        with code.when(failed.get().differs(0)):
            self._signs.swap_atomically(WAITING, 1)
            deadline = nanoseconds(code) + _SPIN_NANOSECONDS
            with code.loop_while(lambda: failed.get().differs(0) & (nanoseconds(code) < deadline)):
                failed.set(code.call_library("sem_trywait", "i32", semaphore))
            with code.loop_while(lambda: failed.get().differs(0)):  # a signal may interrupt it
                failed.set(code.call_library("sem_wait", "i32", semaphore))
            self._signs.swap_atomically(WAITING, 0)

    def transfer(self, call: str, owner: Value, memory: Pointer, size: Value, offset: Value) -> None:
        """Copy to or from a rank's outbox, with "pwrite" or "pread". One call moves at most 2 GB."""
        code = self._code
        file = self._outboxes.load(owner)
        done = Variable(code.constant(0, "i64"))
        with code.loop_while(lambda: (done.get() < size) & self.is_sound()):
            moved = code.call_library(call, "i64", file, memory + done.get(), size - done.get(), offset + done.get())
            with code.when(moved < 1):
                self.fail(Fault.CANNOT_COPY, owner)
            done.set(done.get() + moved)


def generate_send(code: Function, _: Target) -> None:
    """Start an exchange. After a fault, this and the other kernel do nothing."""
    post = _Post(code)
    with code.when(post.is_sound()):
        post.state.add(EXCHANGES, code.constant(1, "i64"))
        may_be_reading = post.state + STATE_HEAD
        with code.loop(0, post.ranks) as peer, code.when(may_be_reading.load(peer) > 0):
            post.lower(post.note(post.rank, peer) + READ)
            may_be_reading.store(peer, code.constant(0, "i64"))

        post.transfer("pwrite", post.rank, post.content, post.byte_count, offset=code.constant(0, "i64"))
        with code.loop(0, post.peer_count) as index, code.when(post.is_sound()):
            peer, offset, size = (post.parts.load(index * 3 + column) for column in range(3))
            note = post.note(post.rank, peer)
            note.store(_EXCHANGE, post.state.load(EXCHANGES))
            note.store(_TAG, post.tag)
            note.store(_OFFSET, offset)
            note.store(_SIZE, size)
            may_be_reading.store(peer, code.constant(1, "i64"))
            code.call_library("sem_post", "i32", note + WRITTEN)


def generate_receive(code: Function, _: Target) -> None:
    """Finish the exchange that was started last."""
    post = _Post(code)
    with code.loop(0, post.peer_count) as index, code.when(post.is_sound()):
        peer, offset, size = (post.parts.load(index * 3 + column) for column in range(3))
        note = post.note(peer, post.rank)
        post.lower(note + WRITTEN)
        for field, expected in ((_EXCHANGE, post.state.load(EXCHANGES)), (_TAG, post.tag), (_SIZE, size)):
            with code.when(note.load(field).differs(expected)):
                post.fail(Fault.OUT_OF_STEP, peer)
        post.transfer("pread", peer, post.content + offset, size, note.load(_OFFSET))
        code.call_library("sem_post", "i32", note + READ)
