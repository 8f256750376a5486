"""The keeper of a rank on another host: it starts the rank, reports on it, and kills it when the driver hangs up.

A keeper makes three connections to the driver. The rank inherits two of them, for its messages and for its log, so the
keeper never touches a step's data. On the third:

    driver to keeper   one LaunchOrder, and then any message to ask for the rank's vitals
    keeper to driver   the rank's pid, then Vitals for each question, and once, unasked, a text on how the rank ended
"""

import contextlib
import os
import socket
from typing import NamedTuple, NoReturn

from gpcalc.pool.launchers.environment import rank_environment
from gpcalc.pool.launchers.network import Address, connect, give_up_after, interface_of
from gpcalc.pool.launchers.process import RankProcess
from gpcalc.protocol.channel import Channel
from gpcalc.runtime.resources import allowed_cores, cores_by_rank

ROLES = ("control", "log", "keeper")  # of the three connections, in the order in which they are made
_POLL = 0.1  # seconds between looks at the rank


class Invitation(NamedTuple):
    """Tells a keeper where the driver listens. It travels through Ray, or down the first task's line."""

    address: Address
    secret: bytes
    rank: int


class HostCores(NamedTuple):
    """A host, and the cores that a process may use there. Ranks for which this is equal must share those cores."""

    host: str
    cores: tuple[int, ...]

    @classmethod
    def here(cls) -> "HostCores":
        return cls(socket.gethostname(), tuple(allowed_cores()))


class Introduction(NamedTuple):
    """What a keeper says first on each of its connections."""

    rank: int
    role: str  # one of ROLES
    host_cores: HostCores


class LaunchOrder(NamedTuple):
    """Tells a keeper how to start its rank, once the driver has heard from all keepers."""

    threads: int
    sharers: int  # how many ranks have the same HostCores
    place: int  # this rank's index among those
    interface: str | None  # the network interface that the user chose in the driver
    timeout: float  # seconds for which the driver's host may be silent


def keep_rank(invitation: Invitation) -> bool:
    """Run one rank until the driver no longer wants it. Say whether the driver's host was still in reach then."""
    try:
        _start_and_report(invitation)
    except ConnectionError:  # the driver has hung up, which is how every pool ends
        return True
    except OSError:
        return False


def _start_and_report(invitation: Invitation) -> NoReturn:
    """Call the driver, start the rank, and report on it. When a connection fails, kill the rank and raise."""
    with contextlib.ExitStack() as cleanup:
        control = cleanup.enter_context(_call_driver(invitation, "control"))
        log = cleanup.enter_context(_call_driver(invitation, "log"))
        line = cleanup.enter_context(_call_driver(invitation, "keeper"))
        channel = Channel(line)
        order: LaunchOrder = channel.receive()
        give_up_after(line, order.timeout)

        interface = os.environ.get("GLOO_SOCKET_IFNAME") or order.interface or interface_of(line)
        cores = cores_by_rank(order.sharers, order.threads)[order.place]
        process = RankProcess(control, log, rank_environment(order.threads, interface), cores)
        cleanup.callback(process.reap)
        cleanup.callback(process.kill)
        control.close()  # the rank has its own copies
        log.close()
        _report(channel, process)


def _call_driver(invitation: Invitation, role: str) -> socket.socket:
    return connect(invitation.address, invitation.secret, Introduction(invitation.rank, role, HostCores.here()))


def _report(channel: Channel, process: RankProcess) -> NoReturn:
    channel.send(process.pid)
    ending = None
    while True:
        question = channel.receive_within(_POLL)
        if question is not None:
            channel.send(process.vitals())
        if ending is None:
            ending = process.how_it_ended()
            if ending is not None:
                channel.send(ending)
