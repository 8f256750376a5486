"""Ctrl-C and SIGTERM as exceptions that never land in the middle of a write."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self


class Terminated(SystemExit):
    """By SIGTERM. Its exit status is the one that a shell would give."""


def _terminate(number: int, _: FrameType | None) -> None:
    raise Terminated(128 + number)


class Interrupts:
    """While it is entered, SIGTERM raises at once, since a step may outlast a scheduler's grace period.

    Once a signal has raised, later ones wait until the clean-up that follows has passed through `held`.
    """

    def __init__(self) -> None:
        self._holding = False
        self._pending: int | None = None
        self._previous: dict[int, Any] = {}
        self._actions: dict[int, Callable[[int, FrameType | None], Any]] = {signal.SIGTERM: _terminate}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            if callable(on_ctrl_c := signal.getsignal(signal.SIGINT)):
                self._actions[signal.SIGINT] = on_ctrl_c
            self._previous = {number: signal.signal(number, self._arrive) for number in self._actions}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        if self._holding:
            self._pending = self._pending or number
            return
        self._holding = True
        self._actions[number](number, frame)
        self._holding = False  # the script's own handler chose not to raise

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A signal that arrives inside takes effect at the end. Libraries turn one in mid-write into other errors."""
        self._holding = True
        try:
            yield
        finally:
            self._holding = False
            number, self._pending = self._pending, None
            if number is not None:
                self._arrive(number, None)
