"""A round that may last for minutes: the ranks report on their way, and Ctrl-C asks them to stop."""

import selectors
import time
from collections.abc import Callable, Sequence

from gpcalc.pool.launchers.base import RankHandle
from gpcalc.pool.round import RankFailure, Round
from gpcalc.protocol.messages import Progress, Reached, Reply, Stop
from gpcalc.runtime.signals import Interrupts

_STOP_PATIENCE = 2.0  # seconds for the ranks to finish their step, before they are killed


class Listener:
    """What a job gives to a `LongRound`, and what it learns from it.

    Attributes:
        interrupts: The job holds these back. The round lets them through only while it waits, so none cuts a message.
        hear: Is called with a rank's index and each report that it sends on its way.
        interruption: What a signal has raised, if the ranks were asked to stop. The job must raise it in the end.
    """

    def __init__(self, interrupts: Interrupts, hear: Callable[[int, Reached | Progress], None]) -> None:
        self.interrupts = interrupts
        self.hear = hear
        self.interruption: BaseException | None = None

    def make_round(self, ranks: list[RankHandle], selector: selectors.BaseSelector, timeout: float) -> Round:
        """Stand in for the class `Round`."""
        return LongRound(ranks, selector, timeout, self)


class LongRound(Round):
    """A `Round` with a listener."""

    def __init__(
        self, ranks: list[RankHandle], selector: selectors.BaseSelector, timeout: float, listener: Listener
    ) -> None:
        super().__init__(ranks, selector, timeout)
        self._listener = listener
        self._stop_deadline = 0.0

    def run(self, requests: Sequence[object]) -> list[Reply]:
        try:
            return super().run(requests)
        except RankFailure:
            if self._listener.interruption is None:
                raise
            raise self._listener.interruption from None  # nobody wants a new pool now

    def _serve_sockets(self, patience: float) -> None:
        listener = self._listener
        if listener.interruption is not None:
            seconds_left = self._stop_deadline - time.monotonic()
            if seconds_left <= 0:
                raise listener.interruption
            super()._serve_sockets(min(patience, seconds_left))
            return

        try:
            with listener.interrupts.released():
                is_ready = self._selector.select(patience)
        except BaseException as interruption:
            listener.interruption = interruption
            self._stop_deadline = time.monotonic() + _STOP_PATIENCE
            self._send(0, Stop())
            return
        if is_ready:
            super()._serve_sockets(0)

    def _handle(self, index: int, message: object) -> None:
        if isinstance(message, Reached | Progress):
            self._listener.hear(index, message)
        else:
            super()._handle(index, message)
