"""Messages over a socket, blocking or not.

A message is a pickle. Its large arrays travel beside the pickle, so they are not copied into it and out of it again.
On the wire, with every number a little-endian int64:

    | size of the pickle | count of arrays | the pickle | size of each array | the arrays' bytes |

A channel unpickles what it reads, so use it only on a socket pair, or on a connection whose other end has proved that
it knows the secret.
"""

import contextlib
import copyreg
import io
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Generator
from typing import Any

import numpy as np

_SEND_BUFFER = 4 * 2**20  # bytes
_LEAST_BESIDE = 2**14  # bytes; copying a smaller array into the pickle is quicker than sending it by itself
_MOST_AT_ONCE = 2**30  # bytes; macOS refuses a call with a buffer of 2 GiB or more, where Linux moves a part of it
_NUMBER_BYTES = 8
_HEAD = struct.Struct("<qq")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


def _reduce_array(array: np.ndarray) -> Any:
    """Describe a plain array of numbers briefly. NumPy's own way takes several times as long, for a small one."""
    if array.dtype.kind in "fiub" and array.flags.c_contiguous and array.size:
        return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(array.data))
    return array.__reduce_ex__(5)


class Channel:
    """One end of a connection that carries messages. On a non-blocking socket, no method but `receive_within` waits."""

    _parser: Generator[memoryview, None, Any]  # of the message that is arriving
    _unfilled: memoryview  # what is still missing of the buffer that the parser has asked for

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        if connection.family == socket.AF_UNIX:  # TCP tunes its own buffers
            with contextlib.suppress(OSError):  # a large message then wakes the other end less often
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        self.bytes_moved = 0  # in both directions
        self._outgoing: deque[memoryview] = deque()
        self._expect_message()

    @property
    def has_unsent(self) -> bool:
        """Whether some bytes wait for `flush`."""
        return bool(self._outgoing)

    def send(self, message: object) -> None:
        """Send a message. On a non-blocking socket, go on calling `flush` for as long as `has_unsent`."""
        arrays: list[memoryview] = []

        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            array = buffer.raw()
            if len(array) < _LEAST_BESIDE:
                return True
            arrays.append(array)
            return False

        stream = io.BytesIO()
        pickler = pickle.Pickler(stream, protocol=5, buffer_callback=stays_inside)
        pickler.dispatch_table = {**copyreg.dispatch_table, np.ndarray: _reduce_array}
        pickler.dump(message)
        pickled = stream.getvalue()
        sizes = struct.pack(f"<{len(arrays)}q", *map(len, arrays))
        self._outgoing.append(memoryview(_HEAD.pack(len(pickled), len(arrays)) + pickled + sizes))
        self._outgoing.extend(arrays)
        self.flush()

    def flush(self) -> None:
        """Send as many of the waiting bytes as the socket takes."""
        while self._outgoing:
            try:
                sent = self.socket.send(self._outgoing[0][:_MOST_AT_ONCE], _NO_SIGPIPE)
            except BlockingIOError:
                return
            self.bytes_moved += sent
            self._outgoing[0] = self._outgoing[0][sent:]
            if not self._outgoing[0]:
                self._outgoing.popleft()

    def receive(self) -> Any:
        """Return the next message, or None if a non-blocking socket has not delivered all of it yet.

        Raises:
            ConnectionResetError: If the other end has closed.
        """
        while True:
            while self._unfilled:
                try:
                    count = self.socket.recv_into(self._unfilled[:_MOST_AT_ONCE])
                except BlockingIOError:
                    return None
                if count == 0:
                    raise ConnectionResetError("the other end has closed")
                self.bytes_moved += count
                self._unfilled = self._unfilled[count:]
            try:
                self._unfilled = next(self._parser)
            except StopIteration as parsed:
                self._expect_message()
                return parsed.value

    def receive_within(self, seconds: float) -> Any:
        """Return the next message, or None if it does not come in time.

        A blocking socket waits for the rest of a message that has begun, however long that takes.
        """
        deadline = time.monotonic() + seconds
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        while poller.poll(1000 * max(deadline - time.monotonic(), 0)):  # in milliseconds
            message = self.receive()
            if message is not None:
                return message
        return None

    def _expect_message(self) -> None:
        self._parser = _parse()
        self._unfilled = next(self._parser)


def _parse() -> Generator[memoryview, None, Any]:
    """Read one message: yield each buffer that the caller must fill before it goes on, and return the message.

    As a generator, it keeps its place while a non-blocking socket delivers the message in pieces.
    """
    head = bytearray(_HEAD.size)
    yield memoryview(head)
    pickle_size, count = _HEAD.unpack(head)
    pickle_and_sizes = np.empty(pickle_size + _NUMBER_BYTES * count, np.uint8).data
    yield pickle_and_sizes
    sizes = struct.unpack_from(f"<{count}q", pickle_and_sizes, offset=pickle_size)
    arrays = [np.empty(size, np.uint8).data for size in sizes]
    yield from arrays
    return pickle.loads(pickle_and_sizes[:pickle_size], buffers=arrays)
