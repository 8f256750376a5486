"""TCP connections on which both ends prove that they know a secret before either unpickles anything.

The proofs are the challenges of `multiprocessing.connection`. A handshake goes like this:

1. The listener sends a greeting, which names the version of gpcalc's messages.
2. The caller makes a claim: a short text that says which secret it will prove, if the listener knows several.
3. The listener challenges the caller.
4. The caller challenges the listener.
5. The caller introduces itself, in the first pickle of the connection.

Nothing is encrypted, so this keeps out strangers who can connect, but not those who can alter the traffic.
"""

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge
from typing import Any, NamedTuple

import psutil

from gpcalc.protocol.channel import Channel

Address = tuple[str, int]
SecretFor = Callable[[str], bytes | None]  # gives the secret for a stranger's or a friend's claim, or None to refuse

HANDSHAKE_PATIENCE = 10.0  # seconds, for a whole handshake
_POLL = 0.1  # seconds between calls of `check`, while nobody connects
_GREETING = b"gpcalc 4"  # the number changes with the messages
_LONGEST_CLAIM = 200  # bytes

# Each side proves itself with its own key, which is one of these followed by the secret. With one key for both, a
# stranger who is challenged could pose as a listener, and have another caller work out the answer.
_CALLER = b"caller "
_LISTENER = b"listener "

_KEEPALIVE_PROBES = 3
_LONGEST_KEEPALIVE_PAUSE = 30000  # seconds; Linux takes no more than 32,767


class Call(NamedTuple):
    """A connection that a listener has accepted."""

    connection: socket.socket
    introduction: Any  # what the caller said about itself


def connect(
    address: Address, secret: bytes, introduction: object, patience: float = HANDSHAKE_PATIENCE, claim: str = ""
) -> socket.socket:
    """Call a listener, and return a blocking socket. Nothing is sent unless the listener greets as gpcalc does.

    Raises:
        ConnectionError: If nobody listens there, or the listener is not gpcalc or has another secret.
        TimeoutError: If connecting, or the handshake after it, takes more than `patience` seconds.
    """
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection(address, patience))
        with _handshake(connection, patience) as peer:
            if peer.recv_bytes(maxlength=len(_GREETING)) != _GREETING:
                raise AuthenticationError("wrong greeting")
            peer.send_bytes(claim.encode())
            answer_challenge(peer, _CALLER + secret)
            deliver_challenge(peer, _LISTENER + secret)
            Channel(connection).send(introduction)
        on_failure.pop_all()
    return connection


def accept(
    listener: socket.socket,
    secret_for: SecretFor,
    count: int,
    patience: float,
    check: Callable[[], None] = lambda: None,
) -> list[Call]:
    """Accept callers that know the secret, one after the other, and hang up on all others.

    Args:
        listener: A listening socket.
        secret_for: Says what both ends must know.
        count: How many callers are expected.
        patience: If no caller proves itself for so many seconds, fewer than `count` are returned.
        check: It is called again and again during the wait, and may raise to end it.
    """
    calls: list[Call] = []
    deadline = time.monotonic() + patience
    listener.settimeout(_POLL)
    with contextlib.ExitStack() as on_failure:
        while len(calls) < count and time.monotonic() < deadline:
            check()
            try:
                call = _accept_one(listener, secret_for, min(patience, HANDSHAKE_PATIENCE))
            except OSError:  # nobody has called, or a stranger has
                continue
            on_failure.enter_context(call.connection)
            calls.append(call)
            deadline = time.monotonic() + patience
        on_failure.pop_all()
    return calls


def _accept_one(listener: socket.socket, secret_for: SecretFor, patience: float) -> Call:
    """The listener's side of the handshake."""
    connection, _ = listener.accept()
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(connection)
        with _handshake(connection, patience) as peer:
            peer.send_bytes(_GREETING)
            secret = secret_for(peer.recv_bytes(maxlength=_LONGEST_CLAIM).decode(errors="replace"))
            if secret is None:
                raise AuthenticationError("the claim is refused")
            deliver_challenge(peer, _CALLER + secret)
            answer_challenge(peer, _LISTENER + secret)
            introduction = Channel(connection).receive()
        connection.settimeout(HANDSHAKE_PATIENCE)  # nor may a later send wait for ever on a host that is gone
        on_failure.pop_all()
    return Call(connection, introduction)


@contextlib.contextmanager
def _handshake(connection: socket.socket, patience: float) -> Iterator[Connection]:
    """Lend the socket out as the `Connection` that the challenges need, for at most `patience` seconds in all.

    A `Connection` has no timeout, and a timeout for each read would not stop a peer that sends one byte at a time.
    So a timer shuts the socket down, which ends any read or write that is waiting.

    Raises:
        TimeoutError: If the time ran out.
        ConnectionError: If the handshake failed in any other way.
    """
    connection.setblocking(True)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    expired = threading.Event()

    def hang_up() -> None:
        expired.set()
        with contextlib.suppress(OSError):
            connection.shutdown(socket.SHUT_RDWR)

    timer = threading.Timer(patience, hang_up)
    timer.daemon = True
    timer.start()
    try:
        with Connection(os.dup(connection.fileno())) as peer:
            yield peer
    # Python 3.11 answers a malformed challenge with an AssertionError, and later ones with an AuthenticationError.
    except (AuthenticationError, AssertionError, EOFError, OSError) as error:
        if not expired.is_set():
            raise ConnectionError(
                "it is not this release of gpcalc, or belongs to another job: is GPCALC_SECRET the same in every task?"
            ) from error
    finally:
        timer.cancel()
        timer.join()
    if expired.is_set():
        raise TimeoutError(f"it did not finish the handshake within {patience:g} s")


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Have the system end the connection if the other host is silent for that long.

    The systems of the two hosts do this between themselves, so a process that is merely busy does not count as silent.
    """
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    pauses = 1 + _KEEPALIVE_PROBES  # one before the first probe, and one after each
    pause = int(min(max(seconds / pauses, 1), _LONGEST_KEEPALIVE_PAUSE))
    options = {
        "TCP_KEEPIDLE": pause,
        "TCP_KEEPINTVL": pause,
        "TCP_KEEPCNT": _KEEPALIVE_PROBES,
        "TCP_USER_TIMEOUT": 1000 * pauses * pause,  # in milliseconds; it covers data that is never acknowledged
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def interface_of(connection: socket.socket) -> str | None:
    """Return the name of the network interface that has this end's address."""
    own_address, *_ = connection.getsockname()
    for name, entries in psutil.net_if_addrs().items():
        addresses = [entry.address for entry in entries]
        if own_address in addresses:
            return name
    return None
