"""A rank's process: it answers the driver's requests one by one, and dies with the driver."""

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

from gpcalc.protocol.channel import Channel
from gpcalc.protocol.messages import Raised, Reply
from gpcalc.rank.driver_line import DriverLine
from gpcalc.runtime.meter import Meter

_OUT_OF_MEMORY_SCORE = 800  # of 1000. Linux ends the process with the highest score first.


def main(control_descriptor: str, lifeline_descriptor: str) -> None:
    """Serve the driver until it is gone. The arguments come from the command line, and name inherited sockets.

    Args:
        control_descriptor: The socket that carries the messages.
        lifeline_descriptor: A socket that carries nothing, and that closes when the rank's parent ends.
    """
    faulthandler.enable(all_threads=False)
    control = int(control_descriptor)
    lifeline = int(lifeline_descriptor)
    os.set_inheritable(control, False)
    os.set_inheritable(lifeline, False)
    _die_with_parent(lifeline)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a scheduler sends it to every process; the driver decides
    with contextlib.suppress(OSError):  # if memory runs out, lose a rank rather than the user's script
        Path("/proc/self/oom_score_adj").write_text(str(_OUT_OF_MEMORY_SCORE))

    meter = Meter()
    with contextlib.suppress(ConnectionError):
        channel = Channel(socket.socket(fileno=control))
        _serve(DriverLine(channel, meter), meter)
    os._exit(1)


def _serve(driver: DriverLine, meter: Meter) -> NoReturn:
    """The rank's loop: receive a request, run its job, and send the reply together with what the job cost."""
    driver.begin_work()
    # These bring in torch. They are imported here, so that heartbeats flow meanwhile. Torch's objects last for ever,
    # so collecting garbage among them would only slow the start, and later stall a step.
    gc.disable()
    from gpcalc.rank.jobs import answer
    from gpcalc.rank.state import RankState
    from gpcalc.transport.link import LinkError

    gc.freeze()
    gc.enable()

    state = RankState(driver, meter)
    warning_texts = _collect_warnings()
    while True:
        request = driver.receive()
        meter.reset()
        driver.begin_work()
        started = time.perf_counter()
        try:
            body = answer(state, request)
        except BaseException as error:
            # Staying alive keeps the peers from reporting a broken link in place of this cause.
            driver.finish_work(Raised(traceback.format_exc(), in_collective=isinstance(error, LinkError)))
            continue
        reply = Reply(
            body=body,
            collectives=meter.collectives,
            signature=state.link.signature,
            seconds=_seconds_by_phase(meter, total=time.perf_counter() - started),
            bytes_sent=meter.bytes_sent,
            peak_memory=state.peak_memory(),
            warnings=warning_texts,
        )
        driver.finish_work(reply)
        warning_texts.clear()
        del request, body, reply  # an idle rank need not hold a checkpoint's bytes, or its last results


def _seconds_by_phase(meter: Meter, total: float) -> dict[str, float]:
    """Return the meter's phases, with the time that none of them booked added to "other"."""
    unbooked = total - sum(meter.seconds.values())
    return {**meter.seconds, "other": meter.seconds["other"] + max(unbooked, 0)}


def _collect_warnings() -> list[str]:
    """Return a list that receives all warnings from here on. Printed ones would only reach the rank's log."""
    texts: list[str] = []

    def collect(message: Warning | str, *_: object, **__: object) -> None:
        texts.append(f"on a rank: {message}")

    warnings.showwarning = collect
    return texts


def _die_with_parent(lifeline: int) -> None:
    """Have this process and its children killed when the parent ends, be that the driver or a keeper.

    The parent never writes to the lifeline, so it becomes readable only when the parent is gone.
    """
    if hasattr(fcntl, "F_SETSIG"):  # on Linux the kernel does it, even to a rank that is stopped or holds the GIL
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def kill_when_readable() -> None:
        with contextlib.suppress(OSError):
            os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=kill_when_readable, daemon=True).start()
