"""Messages arrive whole and in order, however the socket cuts them up."""

import socket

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
