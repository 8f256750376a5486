"""Ctrl-C and SIGTERM as exceptions that never land in the middle of a write.

Python raises KeyboardInterrupt wherever the main thread happens to be, and by default SIGTERM, which a scheduler sends
at the end of a job's time, ends the process with no clean-up at all. Long runs use `Interrupts` instead:

    with Interrupts() as interrupts, interrupts.held():
        try:
            with interrupts.released():
                compute()  # a signal raises here at once
        finally:
            save()  # a signal waits until this is done

The hold begins outside the `try`. If it began in the `finally`, a signal that closely follows an error could come just
before it, and skip the save. A scheduler's SIGTERM does follow closely on the death of a peer that got it first.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Self

_Handler = Callable[[int, FrameType | None], Any]

_SIGNAL_STATUS_BASE = 128  # a shell reports a process that signal n has ended as 128 + n


class Terminated(SystemExit):
    """The process has received SIGTERM. The exit status is the one that a shell would give."""


def _raise_terminated(number: int, _frame: FrameType | None) -> None:
    raise Terminated(_SIGNAL_STATUS_BASE + number)


class Interrupts:
    """A context in which SIGTERM raises `Terminated`, and in which signals can be held back.

    SIGTERM raises at once, rather than after the step, since a step may outlast a scheduler's grace period. Once a
    signal has raised, later ones wait until the end of the next `held` block. So a second Ctrl-C cannot break into the
    clean-up that the first has set off.

    Python handles signals only on the main thread. On any other, this context does nothing.

    Args:
        keep_handlers: Whether SIGTERM keeps the effect that the script, or an outer context, has given it.
    """

    def __init__(self, keep_handlers: bool = False) -> None:
        self._keep_handlers = keep_handlers
        self._holding = False
        self._pending: int | None = None  # the first signal that has arrived while holding
        self._actions: dict[int, _Handler] = {signal.SIGTERM: _raise_terminated}  # what each signal does in the end
        self._previous_handlers: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is not threading.main_thread():
            return self
        # Ctrl-C keeps its effect, which may be a handler of the script's own. If it is ignored, it stays so.
        on_ctrl_c = signal.getsignal(signal.SIGINT)
        if callable(on_ctrl_c):
            self._actions[signal.SIGINT] = on_ctrl_c
        if self._keep_handlers:
            on_sigterm = signal.getsignal(signal.SIGTERM)
            if callable(on_sigterm):
                self._actions[signal.SIGTERM] = on_sigterm
            elif on_sigterm != signal.SIG_DFL:
                del self._actions[signal.SIGTERM]
        for number in self._actions:
            self._previous_handlers[number] = signal.signal(number, self._arrive)
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous_handlers.items():
            # None stands for a handler that was not set from Python, and cannot be put back.
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _arrive(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal: note it for later while holding, and otherwise act on it."""
        if self._holding:
            if self._pending is None:
                self._pending = number
            return
        self._holding = True  # it stays so if the action raises
        self._actions[number](number, frame)
        self._holding = False  # the script's own handler chose not to raise

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Let a signal that arrives inside this block take effect at its end.

        Use it around writes. An interrupted library may leave half a file, or turn the interrupt into another error.
        """
        self._holding = True
        try:
            yield
        finally:
            self._let_through()

    @contextlib.contextmanager
    def released(self) -> Iterator[None]:
        """Inside a `held` block, let signals take effect at once, and first any that has been waiting."""
        try:
            self._let_through()
            yield
        finally:
            self._holding = True

    def _let_through(self) -> None:
        self._holding = False
        pending = self._pending
        self._pending = None
        if pending is not None:
            self._arrive(pending, None)
