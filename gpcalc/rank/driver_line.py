"""A rank's line to the driver. It imports no torch, so that heartbeats flow while torch loads."""

import contextlib
import threading
import time
from typing import Any

from gpcalc.protocol.channel import Channel
from gpcalc.protocol.heartbeat import until_next_beat
from gpcalc.protocol.messages import Heartbeat, Raised, Reply, Stop
from gpcalc.runtime.meter import TICKS, WAITING, Meter

_TIMEOUT_BEFORE_START = 2.0  # seconds; the driver's own arrives with its first request


class DriverLine:
    """The channel to the driver, which the main thread shares with a thread that sends heartbeats.

    Heartbeats flow only from `begin_work` to `finish_work`. An idle driver reads nothing, so an idle rank must send
    nothing.

    Attributes:
        timeout: The seconds after which the driver takes a silent rank for frozen. It sets the heartbeats' pace.
    """

    def __init__(self, channel: Channel, meter: Meter) -> None:
        self.timeout = _TIMEOUT_BEFORE_START
        self._channel = channel
        self._meter = meter
        self._sending = threading.Lock()
        self._busy = threading.Event()
        self._busy_since = time.monotonic()
        threading.Thread(target=self._send_heartbeats, daemon=True).start()

    def receive(self) -> Any:
        """Wait for the driver's next message."""
        while isinstance(message := self._channel.receive(), Stop):
            pass  # the job that it was meant for has ended by itself
        return message

    def has_asked_to_stop(self) -> bool:
        """Say, without waiting, whether a `Stop` has come. The driver sends nothing else during dynamics."""
        return isinstance(self._channel.receive_within(0), Stop)

    def send(self, message: object) -> None:
        """Send a message in the middle of a job."""
        with self._sending:
            self._channel.send(message)

    def begin_work(self) -> None:
        """Start the heartbeats."""
        self._busy_since = time.monotonic()
        self._busy.set()

    def finish_work(self, outcome: Reply | Raised) -> None:
        """Send a job's outcome. No heartbeat follows it."""
        with self._sending:
            self._busy.clear()
            self._channel.send(outcome)

    def _send_heartbeats(self) -> None:
        meter = self._meter
        with contextlib.suppress(OSError):  # the driver is gone, and the process is about to end
            while self._busy.wait():
                now = time.monotonic()
                time.sleep(until_next_beat(now - self._busy_since, self.timeout, now))
                with self._sending:
                    if self._busy.is_set():
                        ticks = int(meter.signs[TICKS])
                        self._channel.send(Heartbeat(ticks, meter.collectives, waiting=bool(meter.signs[WAITING])))
