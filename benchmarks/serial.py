"""The parts of `Dynamics` that more ranks do not speed up, timed for a pool that is too large to start.

The driver's own code runs on the whole structure, and its messages pass through real sockets. Only the ranks are
missing. One thread works both ends of each socket, so the times include the ranks' side, which is really parallel.
"""

import socket
import time
from collections.abc import Callable, Sequence
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units

from gpcalc import Dynamics
from gpcalc.domain.layout import Layout
from gpcalc.motion.balance import Balance
from gpcalc.pool.jobs.advance import Journey
from gpcalc.pool.point import Point
from gpcalc.protocol.channel import Channel
from gpcalc.protocol.messages import Advanced, Reached, Rebuilt, Stepped

_ROW_BYTES = 8 * 20  # what a rank tells each other one in a step of NVT


class SerialSeconds(NamedTuple):
    """The time of each piece of work."""

    recovery_point: float  # receiving one from all ranks
    repartition: float  # from the ranks' last replies to the last of their new atoms


def _through_a_socket(messages: Sequence[object]) -> list[Any]:
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        far.setblocking(False)
        sender = Channel(near)
        receiver = Channel(far)
        received = []
        for message in messages:
            sender.send(message)
            while (arrived := receiver.receive()) is None:
                sender.flush()
            received.append(arrived)
    return received


def _median_seconds(work: Callable[[], object], rounds: int) -> float:
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times)


def _absent_pool(ranks: int, cutoff: float) -> Any:
    """Stand in for a `Client`, whose ranks take any atoms at once."""
    return SimpleNamespace(
        pool=SimpleNamespace(ranks=range(ranks)),
        ready=SimpleNamespace(cutoff=cutoff, elements=range(119)),
        settings=SimpleNamespace(partition="spatial", skin=0.6),
        budget=SimpleNamespace(check_step=lambda sizes: None),
        report=SimpleNamespace(rebuilds=0),
        ask=lambda requests, timed: [SimpleNamespace(body=Rebuilt(0, 0)) for _ in _through_a_socket(requests)],
    )


def driver_seconds(atoms: Atoms, layout: Layout, edge_counts: np.ndarray, cutoff: float) -> SerialSeconds:
    """Time the driver's work for atoms that are divided as `layout` says, and that have these edges."""
    course = Dynamics(atoms, units.fs, temperature_K=300)._current()
    start = Point(course.point.common, course.point.arrays, layout)
    spent = start.common._replace(balance=Balance(weighted=True, achievable=1.0, waste=np.inf))
    reports = []
    answers = []
    for rank, ids in enumerate(layout.owned):
        rows = atoms.positions[ids]
        reports.append(Reached(spent if rank == 0 else None, {name: rows.copy() for name in start.arrays}, None))
        virials = np.zeros((len(ids), 6), np.float32)
        counts = edge_counts[ids].astype(np.int32)
        results = Stepped(np.zeros(len(ids)), rows, virials, counts, 0.0, np.zeros(6), None, 0, None)
        answers.append(Advanced(reports[-1], evaluations=1, rebuilds=0, results=results))

    def repartition() -> None:
        engine: Any = SimpleNamespace(source=SimpleNamespace(name=""))
        journey = Journey(engine, course.recipe, course.cast.system, course.cast.bodies, {}, start)
        client = _absent_pool(len(layout.owned), cutoff)
        journey._take_last_point(_through_a_socket(answers))
        journey._divide_if_due(client)
        assert journey.point.layout is not layout
        journey._place(client)

    return SerialSeconds(
        recovery_point=_median_seconds(lambda: start.followed_by(_through_a_socket(reports)), rounds=5),
        repartition=_median_seconds(repartition, rounds=3),
    )


def message_seconds() -> float:
    """Time the sending and the receiving of one small message over loopback TCP, as a rank does for each other one."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as near:
        far, _ = server.accept()
        near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

        def one_message() -> None:
            near.sendall(bytes(_ROW_BYTES))
            far.recv(_ROW_BYTES, socket.MSG_WAITALL)

        with far:
            return _median_seconds(one_message, rounds=2000)
