"""The handshake, against stand-ins on loopback for peers that are silent, slow, foreign or dishonest."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Client, Connection
from pathlib import Path

import pytest

from gpcalc.pool.launchers import network
from gpcalc.pool.launchers.network import accept, connect
from gpcalc.protocol.channel import Channel

SECRET = b"ours"
EMPTY_CLAIM = bytes(4)


def always_ours(_claim):
    return SECRET


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        listening.settimeout(30)
        yield listening


@pytest.fixture
def threads():
    with ThreadPoolExecutor(2) as executor:
        yield executor


class LeavesAMark:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def say_nothing(connection):
    with connection, contextlib.suppress(OSError):
        while connection.recv(100):
            pass


def drip(connection):
    """Announce a long message. Each of its bytes comes soon, but all of them take over ten seconds."""
    with connection, contextlib.suppress(OSError):
        for byte in b"\0\0\0\xff" + bytes(255):
            connection.sendall(bytes([byte]))
            time.sleep(0.05)


@pytest.mark.parametrize("behave", [say_nothing, drip])
def test_a_caller_gives_up_on_a_silent_or_slow_listener(listener, threads, behave):
    def serve():
        connection, _ = listener.accept()
        connection.sendall(b"\0\0\0\x08gpcalc 4")
        behave(connection)

    threads.submit(serve)
    began = time.monotonic()
    with pytest.raises(TimeoutError):
        connect(listener.getsockname(), SECRET, "me", patience=0.5)
    assert time.monotonic() - began < 5


@pytest.mark.parametrize("behave", [say_nothing, drip])
def test_a_listener_gets_past_a_silent_or_slow_caller(listener, threads, monkeypatch, behave):
    monkeypatch.setattr(network, "HANDSHAKE_PATIENCE", 1.0)
    stranger = socket.create_connection(listener.getsockname(), timeout=30)
    threads.submit(behave, stranger)
    accepted = threads.submit(accept, listener, always_ours, 1, 30)
    with connect(listener.getsockname(), SECRET, "me", patience=8):
        (call,) = accepted.result()
        call.connection.close()
    assert call.introduction == "me"


def test_a_connection_outlasts_the_handshakes_deadline(listener, threads):
    accepted = threads.submit(accept, listener, always_ours, 1, 1.0)
    with connect(listener.getsockname(), SECRET, "me", patience=1.0) as caller, accepted.result()[0].connection as end:
        time.sleep(1.2)
        Channel(caller).send("still here")
        assert Channel(end).receive() == "still here"


@pytest.mark.parametrize(
    "speech",
    [
        b"",
        b"SSH-2.0-OpenSSH\r\n",
        b"gpcalc 1" + bytes(16),  # the released version
        b"\0\0\0\x08gpcalc 3\0\0\0\x1f#CHALLENGE#" + bytes(20),  # an earlier greeting, and a real challenge
        b"\0\0\0\x08gpcalc 5\0\0\0\x1f#CHALLENGE#" + bytes(20),  # a later one
        b"\0\0\0\x08gpcalc 4",  # nothing follows the greeting
        b"\0\0\0\x08gpcalc 4\0\0\0\x05hello",  # no challenge follows the greeting
    ],
)
def test_a_caller_tells_a_foreign_listener_nothing(listener, threads, speech):
    def serve():
        with listener.accept()[0] as connection, contextlib.suppress(ConnectionResetError):
            connection.sendall(speech)
            with contextlib.suppress(OSError):  # the caller may have hung up already
                connection.shutdown(socket.SHUT_WR)
            return connection.recv(100)

    heard = threads.submit(serve)
    with pytest.raises(ConnectionError, match="not this release of gpcalc"):
        connect(listener.getsockname(), SECRET, "me")
    assert (heard.result() or b"") == (EMPTY_CLAIM if b"gpcalc 4" in speech else b"")


@pytest.mark.parametrize("framing", ["channel", "multiprocessing"])
def test_a_strangers_pickle_is_not_loaded(listener, tmp_path, framing):
    mark = LeavesAMark(tmp_path / "mark")
    with contextlib.ExitStack() as stack:
        if framing == "channel":
            stranger = Channel(stack.enter_context(socket.create_connection(listener.getsockname())))
        else:
            stranger = stack.enter_context(Client(listener.getsockname()))
        stranger.send(mark)
        stranger.send(mark)
        assert accept(listener, always_ours, 1, patience=0.3) == []
    assert not mark.path.exists()


def test_one_caller_cannot_be_made_to_answer_anothers_challenge(listener, threads):
    """A listener without the secret waves the first caller through, and passes its challenge on to the second."""

    def greet_next_caller():
        outcome = threads.submit(connect, listener.getsockname(), SECRET, "me")
        connection, _ = listener.accept()
        peer = Connection(connection.detach())
        peer.send_bytes(network._GREETING)
        peer.recv_bytes()  # the claim
        return peer, outcome

    first, first_outcome = greet_next_caller()
    second, _ = greet_next_caller()
    with first, second:
        first.send_bytes(b"#CHALLENGE#" + bytes(20))
        first.recv_bytes()
        first.send_bytes(b"#WELCOME#")
        second.send_bytes(first.recv_bytes())
        first.send_bytes(second.recv_bytes())
        assert first.recv_bytes() == b"#FAILURE#"
    with pytest.raises(ConnectionError, match="another job"):
        first_outcome.result()
