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
