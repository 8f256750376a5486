"""Keep a fork of the user's process away from its parent's ranks.

A forked child inherits every socket. If it kept a rank's lifeline open, that rank would outlive the driver. If it
cleaned up at its exit, it would kill its parent's pool.
"""

import os
import socket
import weakref


class ForkSafe:
    """Holds sockets, and closes a forked child's copies of them as soon as that child starts.

    Attributes:
        inherited: True in a forked child, which must then leave alone whatever the object stands for.
    """

    def __init__(self, *sockets: socket.socket) -> None:
        self.inherited = False
        self._sockets = sockets
        _instances.add(self)

    def close_sockets(self) -> None:
        for connection in self._sockets:
            connection.close()

    def disown(self) -> None:
        """Let go of everything, without disturbing the parent's use of it. This runs in the child of a fork."""
        self.inherited = True
        self.close_sockets()


def _disown_everything() -> None:
    for instance in _instances:
        instance.disown()


_instances: weakref.WeakSet[ForkSafe] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_everything)
