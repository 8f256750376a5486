"""TCP connections on which both ends prove that they know a secret before either unpickles anything."""

import contextlib
import hmac
import secrets
import socket
import time
from collections.abc import Callable
from typing import Any

import psutil

from gpcalc.protocol.channel import Channel

Address = tuple[str, int]

_GREETING = b"gpcalc 1"  # the number changes with the messages
_NONCE, _PROOF = 16, 32  # bytes
_PATIENCE = 10.0  # seconds, for each part of the handshake
_POLL = 0.1


def _read(connection: socket.socket, size: int) -> bytes:
    content = b""
    while len(content) < size:
        if not (part := connection.recv(size - len(content))):
            raise ConnectionError("it closed the connection: is GPCALC_SECRET the same in every task?")
        content += part
    return content


def _proof(secret: bytes, side: bytes, nonce: bytes) -> bytes:
    return hmac.digest(secret, side + nonce, "sha256")


def _check_proof(connection: socket.socket, expected: bytes) -> None:
    if not hmac.compare_digest(_read(connection, _PROOF), expected):
        raise ConnectionError("it belongs to another job")


def connect(address: Address, secret: bytes, introduction: object, patience: float = _PATIENCE) -> socket.socket:
    """A blocking socket. Nothing is sent unless the listener greets as gpcalc does."""
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.create_connection(address, patience))
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if _read(connection, len(_GREETING)) != _GREETING:
            raise ConnectionError("it is not this release of gpcalc")
        nonce = secrets.token_bytes(_NONCE)
        connection.sendall(_proof(secret, b"caller", _read(connection, _NONCE)) + nonce)
        _check_proof(connection, _proof(secret, b"listener", nonce))
        Channel(connection).send(introduction)
        connection.settimeout(None)
        on_failure.pop_all()
    return connection


def accept(
    listener: socket.socket, secret: bytes, count: int, patience: float, check: Callable[[], None] = lambda: None
) -> list[tuple[socket.socket, Any]]:
    """Up to `count` connections with their introductions; fewer if none comes for `patience` seconds.

    `check` is called while waiting, and may raise.
    """
    accepted, deadline = list[tuple[socket.socket, Any]](), time.monotonic() + patience
    listener.settimeout(_POLL)
    with contextlib.ExitStack() as on_failure:
        while len(accepted) < count and time.monotonic() < deadline:
            check()
            with contextlib.suppress(OSError), contextlib.ExitStack() as if_stranger:
                connection = if_stranger.enter_context(listener.accept()[0])
                connection.settimeout(_PATIENCE)
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                nonce = secrets.token_bytes(_NONCE)
                connection.sendall(_GREETING + nonce)
                _check_proof(connection, _proof(secret, b"caller", nonce))
                connection.sendall(_proof(secret, b"listener", _read(connection, _NONCE)))
                accepted.append((connection, Channel(connection).receive()))
                on_failure.push(if_stranger.pop_all())
                deadline = time.monotonic() + patience
        on_failure.pop_all()
    return accepted


def give_up_after(connection: socket.socket, seconds: float) -> None:
    """Have the system end the connection if the other host is silent for that long. A busy process is not silent."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    quarter = int(min(max(seconds / 4, 1), 30000))
    options = {"TCP_KEEPIDLE": quarter, "TCP_KEEPINTVL": quarter, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 4000 * quarter}
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def interface_of(connection: socket.socket) -> str | None:
    """The network interface that has this end's address."""
    own = connection.getsockname()[0]
    return next((name for name, found in psutil.net_if_addrs().items() if own in [a.address for a in found]), None)
