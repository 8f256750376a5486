"""Ranks under Ray actors in a placement group. Ray finds the room; supervision and messages are the pool's own."""

import math
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

from gpcalc.errors import InputError, WorkerError
from gpcalc.pool.launchers.base import Launcher, PoolShape, RankHandle
from gpcalc.pool.launchers.keeper import Summons, keep
from gpcalc.pool.launchers.remote import RemoteRank, gather_ranks
from gpcalc.pool.resources import MOST_DEFAULT_RANKS, usable_cores
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox

try:
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise InputError('launcher="ray" needs Ray: install gpcalc with its extra, gpcalc[ray]') from error

_BUSY_PATIENCE = 10.0  # seconds to wait for resources that others hold
_REPLACEMENT_PATIENCE = 60.0  # Ray is slow to notice that a node is gone

Resources = dict[str, float]


class RankKeeper:
    def keep(self, summons: Summons) -> None:
        if not keep(summons):
            raise WorkerError(f"rank {summons.rank} cannot reach the driver at {summons.address[0]}")


def _room(nodes: Sequence[Resources], bundle: Resources) -> int:
    """How many ranks fit."""
    return sum(min(int(node.get(name, 0) // amount) for name, amount in bundle.items()) for node in nodes)


def _bundle(threads: int, on_gpu: bool) -> Resources:
    return {"CPU": float(threads)} | ({"GPU": 1.0} if on_gpu else {})


def _shape(settings: Settings, nodes: Sequence[Resources]) -> PoolShape:
    if settings.device not in ("auto", "cpu", "cuda"):
        raise InputError(f"Ray assigns the GPUs, so device must be 'auto', 'cpu' or 'cuda', but is {settings.device!r}")
    gpus = _room(nodes, _bundle(1, on_gpu=True))
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    workers, threads = settings.workers or (max(gpus, 1) if on_gpu else None), settings.threads
    widest = int(max([1, *(node.get("CPU", 0) for node in nodes)]))
    if workers is None:
        threads = threads or math.ceil(widest / MOST_DEFAULT_RANKS)
        workers = max(_room(nodes, _bundle(threads, on_gpu)), 1)
    fitting = (count for count in range(widest, 0, -1) if _room(nodes, _bundle(count, on_gpu)) >= workers)
    return PoolShape(("cuda" if on_gpu else "cpu",) * workers, threads or next(fitting, 1))


def _answers(node: dict[str, Any]) -> bool:
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), timeout=1).close()
    except OSError:
        return False
    return True


class RayLauncher(Launcher):
    _own_cluster: ClassVar[str | None] = None  # the address of the local cluster that gpcalc has started
    _users: ClassVar[weakref.WeakSet["RayLauncher"]] = weakref.WeakSet()

    def __init__(self, settings: Settings) -> None:
        self._settings, self._pid = settings, os.getpid()
        self._last: list[tuple[RemoteRank, str]] = []  # with their nodes

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        if os.getpid() != self._pid:
            raise InputError('a forked process cannot use launcher="ray": Ray does not survive a fork')
        self._connect()
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        lost = [(rank, node) for rank, node in self._last if rank.lost and node in nodes]
        down = {node for rank, node in lost if rank.silent or not _answers(nodes[node])}
        resources = [node["Resources"] for name, node in nodes.items() if name not in down]
        shape = self.shape or _shape(self._settings, resources)
        size, bundle = len(shape.devices), _bundle(shape.threads, shape.devices[0] != "cpu")
        group = self._reserve(size, bundle, resources, down, cleanup)

        actors, calls = list[Any](), list[Any]()
        cleanup.callback(actors.clear)  # an actor lives as long as its handle

        def summon(summons: Summons) -> None:
            place = PlacementGroupSchedulingStrategy(group, summons.rank)
            options = {"num_cpus": bundle["CPU"], "num_gpus": bundle.get("GPU", 0), "scheduling_strategy": place}
            actors.append(ray.remote(**options)(RankKeeper).remote())
            calls.append(actors[-1].keep.remote(summons))

        def check() -> None:
            try:
                ray.get(ray.wait(calls, timeout=0)[0])
            except ray.exceptions.RayError as error:
                raise WorkerError(f"a Ray actor could not start its rank. Is gpcalc on every node?\n{error}") from None

        address, timeout = ray.util.get_node_ip_address(), self._settings.timeout
        started = gather_ranks(address, size, shape.threads, timeout, summon, check)
        ranks.extend(started)
        places = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self.shape, self._last = shape, [(rank, places[index]) for index, rank in enumerate(started)]
        return ()

    def _connect(self) -> None:
        if not ray.is_initialized():
            if os.environ.get("RAY_ADDRESS"):
                ray.init()
            else:
                ray.init(address="local", num_cpus=usable_cores(), include_dashboard=False)
                RayLauncher._own_cluster = ray.get_runtime_context().gcs_address
        self._users.add(self)

    def _reserve(self, size: int, bundle: Resources, nodes: list[Resources], down: set[str], cleanup: ExitStack) -> Any:
        def amounts(resources: Resources) -> str:
            return " and ".join(f"{resources.get(name, 0):g} {name}" for name in bundle)

        wanted = f"{size} ranks need {amounts(bundle)} each"
        if (room := _room(nodes, bundle)) < size:
            totals = {name: sum(node.get(name, 0) for node in nodes) for name in bundle}
            raise InputError(f"{wanted}, but the Ray nodes in reach have {amounts(totals)} in all, room for {room}")
        selector = [{"ray.io/node-id": f"!in({','.join(down)})"}] * size if down else None
        group = ray.util.placement_group([bundle] * size, strategy="PACK", bundle_label_selector=selector)
        cleanup.callback(_release, group, ray.get_runtime_context().gcs_address, self._pid)
        replacing = any(rank.lost for rank, _ in self._last)
        if not group.wait(_REPLACEMENT_PATIENCE if replacing else _BUSY_PATIENCE):
            raise InputError(f"{wanted}, but other work leaves only {amounts(ray.available_resources())} free in Ray")
        return group

    def close(self) -> None:
        self._users.discard(self)
        if not self._users and _connected_to(self._own_cluster, self._pid):
            RayLauncher._own_cluster = None
            ray.shutdown()


def _connected_to(address: str | None, pid: int) -> bool:
    """Ray's functions start a new cluster if there is none, as after the user's shutdown or at exit."""
    return os.getpid() == pid and ray.is_initialized() and ray.get_runtime_context().gcs_address == address


def _release(group: Any, address: str, pid: int) -> None:
    if _connected_to(address, pid):
        ray.util.remove_placement_group(group)
