"""Messages over a socket, blocking or not. Arrays travel beside the pickle, without a copy.

It unpickles what it reads, so use it only on a socket pair, or on a connection whose other end has proved itself.
"""

import contextlib
import pickle
import select
import socket
import struct
import time
from collections import deque
from collections.abc import Generator
from typing import Any

import numpy as np

_BUFFER = 1 << 22  # bytes
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    _unfilled: memoryview

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        if connection.family == socket.AF_UNIX:  # TCP tunes its own buffers
            with contextlib.suppress(OSError):  # a large message then wakes the other end less often
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
        self.bytes_moved = 0
        self._outgoing: deque[memoryview] = deque()
        self._expect_message()

    @property
    def has_unsent(self) -> bool:
        return bool(self._outgoing)

    def send(self, message: object) -> None:
        """On a non-blocking socket, call `flush` for as long as `has_unsent`."""
        arrays: list[pickle.PickleBuffer] = []
        head = pickle.dumps(message, protocol=5, buffer_callback=arrays.append)
        parts = [array.raw() for array in arrays]
        sizes = [len(head), *map(len, parts)]
        self._outgoing.append(memoryview(struct.pack(f"<{len(sizes) + 1}q", len(sizes), *sizes) + head))
        self._outgoing.extend(filter(len, parts))
        self.flush()

    def flush(self) -> None:
        while self._outgoing:
            try:
                sent = self.socket.send(self._outgoing[0], _NO_SIGPIPE)
            except BlockingIOError:
                return
            self.bytes_moved += sent
            self._outgoing[0] = self._outgoing[0][sent:]
            if not self._outgoing[0]:
                self._outgoing.popleft()

    def receive(self) -> Any:
        """The next message, or None if a non-blocking socket has not delivered all of it yet."""
        while True:
            while self._unfilled:
                try:
                    count = self.socket.recv_into(self._unfilled)
                except BlockingIOError:
                    return None
                if count == 0:
                    raise ConnectionResetError("the other end has closed")
                self.bytes_moved += count
                self._unfilled = self._unfilled[count:]
            try:
                self._unfilled = next(self._parser).data
            except StopIteration as parsed:
                self._expect_message()
                return parsed.value

    def receive_within(self, seconds: float) -> Any:
        """The next message, or None if it does not come in time. A blocking socket waits for one that has begun."""
        poller, deadline = select.poll(), time.monotonic() + seconds
        poller.register(self.socket, select.POLLIN)
        while poller.poll(1000 * max(deadline - time.monotonic(), 0)):
            if (message := self.receive()) is not None:
                return message
        return None

    def _expect_message(self) -> None:
        self._parser = _parse()
        self._unfilled = next(self._parser).data


def _parse() -> Generator[np.ndarray, None, Any]:
    """Yields each buffer that must be filled next."""
    yield (count := np.empty(8, np.uint8))
    yield (sizes := np.empty(8 * count.view("<i8")[0], np.uint8))
    parts = [np.empty(size, np.uint8) for size in sizes.view("<i8")]
    yield from parts
    return pickle.loads(parts[0].data, buffers=[part.data for part in parts[1:]])
