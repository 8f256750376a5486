"""Messages arrive whole and in order, however the socket cuts them up."""

import errno
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from gpcalc.protocol.channel import Channel


@pytest.fixture
def ends():
    first, second = socket.socketpair()
    with first, second:
        first.setblocking(False)
        second.setblocking(False)
        yield Channel(first), Channel(second)


def test_a_message_larger_than_the_sockets_buffer(ends):
    sender, receiver = ends
    large = np.arange(3_000_000.0).reshape(-1, 3)
    sender.send({"large": large, "empty": np.empty((0, 3))})
    sender.send("next")
    assert sender.has_unsent
    while (message := receiver.receive()) is None:
        sender.flush()
    sender.flush()
    np.testing.assert_array_equal(message["large"], large)
    assert message["empty"].shape == (0, 3)
    assert receiver.receive() == "next"
    assert sender.bytes_moved == receiver.bytes_moved


def test_silence_and_a_closed_end(ends):
    sender, receiver = ends
    assert receiver.receive_within(0.01) is None
    sender.socket.close()
    with pytest.raises(ConnectionResetError):
        receiver.receive_within(1)


@pytest.mark.parametrize("rows", [4, 4000])  # inside the pickle, and beside it
@pytest.mark.parametrize("dtype", ["f8", ">f4", "i4", "u1", "?", "c16", "U3", "O", "M8[s]", "i4,f8"])
def test_arrays_arrive_as_they_were_and_can_be_changed(ends, dtype, rows):
    sender, receiver = ends
    table = np.arange(6 * rows).reshape(rows, 6).astype(dtype)
    arrays = [table, table.T, table[::2, 1:], table[:0], table[1:2, 1].reshape(())]
    sender.send(arrays)
    while (received := receiver.receive()) is None:
        sender.flush()
    for arrived, sent in zip(received, arrays, strict=True):
        np.testing.assert_array_equal(arrived, sent)
        assert arrived.shape == sent.shape
        assert arrived.dtype.newbyteorder("=") == sent.dtype.newbyteorder("=")
        assert arrived.flags.writeable


class LikeMacOS(socket.socket):
    """A real socket that refuses, as XNU does, any call whose buffer is longer than a C int can say."""

    def send(self, buffer, flags=0):
        return super().send(self._checked(buffer), flags)

    def recv_into(self, buffer):
        return super().recv_into(self._checked(buffer))

    @staticmethod
    def _checked(buffer):
        if memoryview(buffer).nbytes > 2**31 - 1:
            raise OSError(errno.EINVAL, "Invalid argument")
        return buffer


@pytest.fixture
def ends_on_macos():
    first, second = (LikeMacOS(fileno=end.detach()) for end in socket.socketpair())
    with first, second:
        yield Channel(first), Channel(second)


def test_both_ends_begin_a_message_of_2_gib_on_macos(ends_on_macos):
    """Neither end touches more of its pages than the socket holds, so this is quick."""
    sender, receiver = ends_on_macos
    sender.socket.setblocking(False)
    receiver.socket.setblocking(False)
    sender.send(np.zeros(2**31, np.uint8))
    assert receiver.receive() is None
    assert receiver.bytes_moved == sender.bytes_moved > 1000


@pytest.mark.slow
def test_a_whole_message_of_over_2_gib_on_macos(ends_on_macos):
    sender, receiver = ends_on_macos
    content = np.arange(2**28 + 1000)  # no two pieces are alike

    def send():
        with sender.socket:  # so that an error here ends the receiver's wait
            sender.send(content)
            sender.send("next")

    with ThreadPoolExecutor(1) as other_thread, receiver.socket:
        sending = other_thread.submit(send)
        received = receiver.receive()
        assert receiver.receive() == "next"
        sending.result()
    assert receiver.bytes_moved > 2**31
    assert np.array_equal(received, content)
