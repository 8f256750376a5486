"""How the tasks of a cluster job meet: the first one listens, and the others call it until it answers."""

import contextlib
import ipaddress
import socket
import time
from collections.abc import Sequence

import psutil

from gpcalc.errors import WorkerError
from gpcalc.pool.launchers.cluster_job import ClusterJob, MeetingPlace
from gpcalc.pool.launchers.network import HANDSHAKE_PATIENCE, Call, accept, connect
from gpcalc.pool.launchers.trust import Trust
from gpcalc.runtime.signals import Interrupts

_RETRY = 0.1  # seconds between calls to a first task that does not listen yet
_EVERY_INTERFACE = ""
_ONE_INTERFACE_SECONDS = 30.0  # without a caller, after which the others are taken to know this host by another address


def await_tasks(job: ClusterJob, timeout: float) -> list[Call]:
    """Listen until all other tasks have called. Each introduces itself with something that has its `number`."""
    places = job.meeting_places()
    calls: list[Call] = []
    # With `Interrupts`, SIGTERM too removes the secret's files.
    with Interrupts(keep_handlers=True), Trust(job, timeout) as trust, contextlib.ExitStack() as on_failure:
        for interface, patience in _where_to_listen(places[0].host, job.one_host, timeout):
            listener, place = _listen(interface, places, backlog=job.size)
            with listener:
                for call in _accept_at(listener, place, trust, job.size - 1 - len(calls), patience):
                    on_failure.enter_context(call.connection)
                    calls.append(call)
            if len(calls) == job.size - 1:
                break
        missing = sorted(set(range(1, job.size)) - {call.introduction.number for call in calls})
        if missing:
            address = f"{place.host}:{place.port}"
            raise WorkerError(f"tasks {missing} did not reach the first task at {address} within {timeout:g} s")
        on_failure.pop_all()
    return calls


def _where_to_listen(host: str, one_host: bool, timeout: float) -> list[tuple[str, float]]:
    """Return the addresses to listen on in turn, each with the seconds that it waits for a caller.

    One is enough if the host's name means the same to all tasks. Where it does not, nothing says which one they call.
    """
    if one_host:
        return [(host, timeout)]
    address = _own_address(host)
    if address is None:
        return [(_EVERY_INTERFACE, timeout)]
    seconds = min(_ONE_INTERFACE_SECONDS, timeout / 4)
    return [(address, seconds), (_EVERY_INTERFACE, timeout - seconds)]


def _own_address(host: str) -> str | None:
    """Return the address of this host that other hosts would find under a name, if this one can tell."""
    try:
        _, _, addresses = socket.gethostbyname_ex(host)
    except OSError:
        return None
    if host in ("localhost", *addresses) and ipaddress.ip_address(addresses[0]).is_loopback:
        return addresses[0]  # loopback is meant. But Debian also gives a host's own name a loopback address.
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    outward = [address for address in addresses if address in own and not ipaddress.ip_address(address).is_loopback]
    return outward[0] if outward else None


def _listen(interface: str, places: Sequence[MeetingPlace], backlog: int) -> tuple[socket.socket, MeetingPlace]:
    """Listen at the first of the places whose port is free."""
    cause = None
    for place in places:
        try:
            return socket.create_server((interface, place.port), backlog=backlog), place
        except OSError as error:
            cause = error
    ports = [place.port for place in places]
    raise WorkerError(f"cannot listen on any of the ports {ports} ({cause}): set GPCALC_ADDRESS=HOST:PORT")


def _accept_at(listener: socket.socket, place: MeetingPlace, trust: Trust, count: int, patience: float) -> list[Call]:
    def sealed_secret_for(claim: str) -> bytes | None:
        secret = trust.secret_for(claim)
        return None if secret is None else place.seal + secret

    return accept(listener, sealed_secret_for, count, patience, check=trust.watch)


def call_first_task(job: ClusterJob, timeout: float, introduction: object) -> socket.socket:
    """Try each place with each secret, again and again, until the first task answers or the time is up."""
    places = job.meeting_places()
    patience = min(timeout, HANDSHAKE_PATIENCE)
    deadline = time.monotonic() + timeout
    causes: dict[MeetingPlace, OSError] = {}
    with Interrupts(keep_handlers=True), Trust(job, timeout) as trust:
        while True:
            offers = trust.offers()
            for place in places:
                for claim, secret in offers.items():
                    try:
                        return connect((place.host, place.port), place.seal + secret, introduction, patience, claim)
                    except OSError as error:
                        causes[place] = error
            trust.watch()
            time.sleep(_RETRY)
            if causes and time.monotonic() >= deadline:
                host, port, _ = places[0]
                raise WorkerError(f"task {job.task} cannot reach the first task at {host}:{port}: {causes[places[0]]}")
