"""A rank's process: answer requests, send heartbeats, and die with the driver."""

import contextlib
import faulthandler
import fcntl
import gc
import os
import signal
import socket
import threading
import time
import traceback
import warnings
from pathlib import Path
from typing import NoReturn

from gpcalc.pool.watch import pause_after
from gpcalc.protocol.channel import Channel
from gpcalc.protocol.messages import Heartbeat, Raised, Reply, Start
from gpcalc.runtime.meter import Meter


def _die_with_driver(lifeline: int) -> None:
    """The driver never writes to the lifeline, so it becomes readable only when the driver is gone."""
    if hasattr(fcntl, "F_SETSIG"):  # on Linux the kernel does it, even to a rank that is stopped or holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


class DriverLine:
    """The channel to the driver, shared by the main thread and the heartbeat."""

    def __init__(self, channel: Channel, meter: Meter) -> None:
        self.receive = channel.receive
        self._channel, self._meter = channel, meter
        self._sending = threading.Lock()
        self.busy = threading.Event()  # an idle driver reads nothing, so an idle rank sends nothing
        self.timeout, self._began = 2.0, time.monotonic()  # the driver's timeout arrives with its first request
        threading.Thread(target=self._beat, daemon=True).start()

    def begin(self) -> None:
        self._began = time.monotonic()
        self.busy.set()

    def send(self, message: object) -> None:
        with self._sending:
            if isinstance(message, Reply | Raised):
                self.busy.clear()
            self._channel.send(message)

    def _beat(self) -> None:
        meter = self._meter
        with contextlib.suppress(OSError):
            while self.busy.wait():
                time.sleep(pause_after(time.monotonic() - self._began, self.timeout))
                with self._sending:
                    if self.busy.is_set():
                        self._channel.send(Heartbeat(meter.ticks, meter.collectives, meter.waiting))


def _serve(line: DriverLine, meter: Meter) -> NoReturn:
    line.begin()
    # Imported here, so that heartbeats flow while torch loads. Its objects last for ever, so collecting
    # garbage among them would only slow the start, and later stall a step.
    gc.disable()
    from gpcalc.rank.worker import Worker
    from gpcalc.transport.link import LinkError

    gc.freeze()
    gc.enable()
    worker = Worker(meter, line.send, line.receive)
    raised_warnings: list[str] = []
    warnings.showwarning = lambda message, *_, **__: raised_warnings.append(f"on a rank: {message}")
    while True:
        request = line.receive()
        meter.reset()
        line.timeout = request.settings.timeout if isinstance(request, Start) else line.timeout
        line.begin()
        started = time.perf_counter()
        try:
            body = worker.answer(request)
        except BaseException as error:
            # Staying alive keeps the peers from reporting a broken link in place of this cause.
            line.send(Raised(traceback.format_exc(), isinstance(error, LinkError)))
            continue
        seconds = {**meter.seconds, "other": max(time.perf_counter() - started - sum(meter.seconds.values()), 0)}
        costs = seconds, meter.bytes_sent, worker.peak_memory
        line.send(Reply(body, meter.collectives, worker.signature, *costs, raised_warnings))
        raised_warnings.clear()
        del request, body  # an idle rank need not hold a checkpoint's bytes


def main(*descriptors: str) -> None:
    faulthandler.enable(all_threads=False)
    control, lifeline = map(int, descriptors)
    for descriptor in (control, lifeline):
        os.set_inheritable(descriptor, False)
    _die_with_driver(lifeline)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; the driver decides
    with contextlib.suppress(OSError):  # if memory runs out, lose a rank rather than the user's script
        Path("/proc/self/oom_score_adj").write_text("800")
    meter = Meter()
    with contextlib.suppress(ConnectionError):
        _serve(DriverLine(Channel(socket.socket(fileno=control)), meter), meter)
    os._exit(1)
