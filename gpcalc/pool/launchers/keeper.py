"""The keeper of a rank on another host: it starts the rank, reports on it, and kills it when the driver hangs up.

The rank inherits connections of its own to the driver, so the keeper never touches a step's data.
"""

import contextlib
import os
import socket
from typing import NamedTuple

from gpcalc.pool.launchers.environment import rank_environment
from gpcalc.pool.launchers.network import Address, connect, give_up_after, interface_of
from gpcalc.pool.launchers.process import RankProcess
from gpcalc.pool.resources import allowed_cores, cores_by_rank
from gpcalc.protocol.channel import Channel

ROLES = ("control", "log", "keeper")
_POLL = 0.1  # seconds between looks at the rank


class Summons(NamedTuple):
    address: Address
    secret: bytes
    rank: int


class Seat(NamedTuple):
    """Ranks with equal seats share those cores."""

    host: str
    cores: tuple[int, ...]

    @classmethod
    def here(cls) -> "Seat":
        return cls(socket.gethostname(), tuple(allowed_cores()))


class Launch(NamedTuple):
    threads: int
    place: int  # among those with the same seat
    sharers: int
    interface: str | None
    timeout: float


def keep(summons: Summons) -> bool:
    """Returns when the rank is no longer wanted, and says whether the driver's host was still in reach.

    It sends the rank's pid, then its vitals for every message, and once, unasked, the text of how it ended.
    """
    try:
        with contextlib.ExitStack() as stack:
            control, log, line = (
                stack.enter_context(connect(summons.address, summons.secret, (summons.rank, role, Seat.here())))
                for role in ROLES
            )
            channel = Channel(line)
            launch: Launch = channel.receive()
            give_up_after(line, launch.timeout)
            interface = os.environ.get("GLOO_SOCKET_IFNAME") or launch.interface or interface_of(line)
            cores = cores_by_rank(launch.sharers, launch.threads)[launch.place]
            process = RankProcess(control, log, rank_environment(launch.threads, interface), cores)
            stack.callback(process.reap)
            stack.callback(process.kill)
            control.close()
            log.close()
            _report(channel, process)
    except ConnectionError:
        return True
    except OSError:
        return False
    return True


def _report(channel: Channel, process: RankProcess) -> None:
    channel.send(process.pid)
    ending = None
    while True:
        if channel.receive_within(_POLL) is not None:
            channel.send(process.vitals())
        if ending is None and (ending := process.how_it_ended()):
            channel.send(ending)
