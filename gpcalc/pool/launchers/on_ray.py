"""Ranks under Ray actors in a placement group. Ray only finds the room: supervision and messages are the pool's own.

In Ray's words, a bundle is the resources that one actor needs, and a placement group reserves several bundles at once.
"""

import math
import os
import socket
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, ClassVar
from unittest import mock

from gpcalc.errors import InputError, WorkerError
from gpcalc.pool.launchers.base import Launcher, PoolShape, RankHandle
from gpcalc.pool.launchers.keeper import Invitation, keep_rank
from gpcalc.pool.launchers.remote import RemoteRank, gather_ranks
from gpcalc.protocol.settings import Settings
from gpcalc.runtime.mailboxes import Mailbox
from gpcalc.runtime.resources import MOST_DEFAULT_RANKS, usable_cpus

try:
    import ray
    from ray._private import ray_constants
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
except ImportError as error:
    raise InputError('launcher="ray" needs Ray: install gpcalc with its extra, gpcalc[ray]') from error

_BUSY_PATIENCE = 10.0  # seconds to wait for resources that others hold
_REPLACEMENT_PATIENCE = 60.0  # the same after a lost rank: Ray is slow to notice that a node is gone
_NODE_PATIENCE = 1.0  # seconds for a node to accept a connection

Resources = dict[str, float]  # such as {"CPU": 4, "GPU": 1}
Node = dict[str, Any]  # as `ray.nodes` describes it


class RankKeeper:
    """The Ray actor that keeps one rank."""

    def keep(self, invitation: Invitation) -> None:
        in_reach = keep_rank(invitation)
        if not in_reach:
            host, _ = invitation.address
            raise WorkerError(f"rank {invitation.rank} cannot reach the driver at {host}")


class RayLauncher(Launcher):
    """Starts ranks wherever a Ray cluster has room. If there is no cluster, it starts a local one."""

    _own_cluster: ClassVar[str | None] = None  # the address of the local cluster that gpcalc has started
    _users: ClassVar[weakref.WeakSet["RayLauncher"]] = weakref.WeakSet()  # the last to close shuts that cluster down

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._pid = os.getpid()
        self._last_ranks: list[tuple[RemoteRank, str]] = []  # each with the id of its node
        self._down: set[str] = set()  # the ids of the nodes that were down at the last launch

    def launch(self, ranks: list[RankHandle], cleanup: ExitStack, model_bytes: int) -> Sequence[Mailbox]:
        if os.getpid() != self._pid:
            raise InputError('a forked process cannot use launcher="ray": Ray does not survive a fork')
        self._connect()
        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        self._down = self._nodes_down(nodes)
        resources = [node["Resources"] for node_id, node in nodes.items() if node_id not in self._down]
        shape = self.shape or _shape(self._settings, resources)
        bundle = _bundle(shape.threads, on_gpu=shape.devices[0] != "cpu")

        group = self._reserve(len(shape.devices), bundle, resources, self._down, cleanup)
        started = self._start_ranks(group, bundle, shape, cleanup)
        ranks.extend(started)
        node_ids = ray.util.placement_group_table(group)["bundles_to_node_id"]
        self.shape = shape
        self._last_ranks = [(rank, node_ids[index]) for index, rank in enumerate(started)]
        return ()

    def close(self) -> None:
        self._users.discard(self)
        if not self._users and _connected_to(self._own_cluster, self._pid):
            RayLauncher._own_cluster = None
            ray.shutdown()

    def _connect(self) -> None:
        """Use the cluster that the script has joined, or the one that RAY_ADDRESS names, or else a new local one."""
        if not ray.is_initialized():
            if os.environ.get("RAY_ADDRESS"):
                ray.init()
            else:
                _start_cluster_on_loopback()
                RayLauncher._own_cluster = ray.get_runtime_context().gcs_address
        self._users.add(self)

    def _nodes_down(self, nodes: dict[str, Node]) -> set[str]:
        """Return the ids of the nodes that Ray still lists as alive, though a pool has seen them go.

        Ray can take longer to notice than a pool lives. So a node stays down, from pool to pool, until it answers.
        """
        silent = {node_id for rank, node_id in self._last_ranks if rank.silent}
        suspects = self._down | {node_id for rank, node_id in self._last_ranks if rank.lost}
        listed = suspects & nodes.keys()
        return {node_id for node_id in listed if node_id in silent or not _answers(nodes[node_id])}

    def _reserve(self, size: int, bundle: Resources, nodes: list[Resources], down: set[str], cleanup: ExitStack) -> Any:
        """Return a placement group of `size` bundles that avoids the nodes which are `down`."""

        def in_words(resources: Resources) -> str:
            return " and ".join(f"{resources.get(name, 0):g} {name}" for name in bundle)

        wanted = f"{size} ranks need {in_words(bundle)} each"
        room = _room(nodes, bundle)
        if room < size:
            totals = {name: sum(node.get(name, 0) for node in nodes) for name in bundle}
            raise InputError(f"{wanted}, but the Ray nodes in reach have {in_words(totals)} in all, room for {room}")

        selectors = None
        if down:
            selectors = [{"ray.io/node-id": f"!in({','.join(down)})"}] * size
        group = ray.util.placement_group([bundle] * size, strategy="PACK", bundle_label_selector=selectors)
        cleanup.callback(_release, group, ray.get_runtime_context().gcs_address, self._pid)
        is_replacement = any(rank.lost for rank, _ in self._last_ranks)
        if not group.wait(_REPLACEMENT_PATIENCE if is_replacement else _BUSY_PATIENCE):
            raise InputError(f"{wanted}, but other work leaves only {in_words(ray.available_resources())} free in Ray")
        return group

    def _start_ranks(self, group: Any, bundle: Resources, shape: PoolShape, cleanup: ExitStack) -> list[RemoteRank]:
        """Start one actor in each bundle of the group, and have it keep a rank."""
        actors: list[Any] = []
        futures: list[Any] = []  # of the actors' `keep`
        cleanup.callback(actors.clear)  # an actor lives as long as its handle

        def invite(invitation: Invitation) -> None:
            make_actor_class = ray.remote(
                num_cpus=bundle["CPU"],
                num_gpus=bundle.get("GPU", 0),
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, invitation.rank),
            )
            actor = make_actor_class(RankKeeper).remote()
            actors.append(actor)
            futures.append(actor.keep.remote(invitation))

        def check() -> None:
            try:
                finished, _ = ray.wait(futures, timeout=0)
                ray.get(finished)
            except ray.exceptions.RayError as error:
                raise WorkerError(f"a Ray actor could not start its rank. Is gpcalc on every node?\n{error}") from None

        return gather_ranks(
            host=ray.util.get_node_ip_address(),
            size=len(shape.devices),
            threads=shape.threads,
            timeout=self._settings.timeout,
            invite=invite,
            check=check,
        )


def _start_cluster_on_loopback() -> None:
    """Start a local cluster. Ray would listen on every interface, and it exchanges a loopback address that it is given.

    Its switch against that is a variable which it reads as it is imported, so the value that it has read is changed.
    """
    with mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False, create=True):
        ray.init(address="local", num_cpus=usable_cpus(), include_dashboard=False)


def _shape(settings: Settings, nodes: Sequence[Resources]) -> PoolShape:
    """By default each GPU gets one rank, or else the ranks fill the cores. Each gets as many threads as still fit."""
    if settings.device not in ("auto", "cpu", "cuda"):
        raise InputError(f"Ray assigns the GPUs, so device must be 'auto', 'cpu' or 'cuda', but is {settings.device!r}")
    gpus = _room(nodes, _bundle(1, on_gpu=True))
    on_gpu = settings.device == "cuda" or (settings.device == "auto" and gpus > 0)
    most_cores = max([1] + [int(node.get("CPU", 0)) for node in nodes])  # of any one node

    workers = settings.workers
    threads = settings.threads
    if workers is None and on_gpu:
        workers = max(gpus, 1)
    elif workers is None:
        threads = threads or math.ceil(most_cores / MOST_DEFAULT_RANKS)
        workers = max(_room(nodes, _bundle(threads, on_gpu=False)), 1)
    if threads is None:
        threads = most_cores
        while threads > 1 and _room(nodes, _bundle(threads, on_gpu=on_gpu)) < workers:
            threads -= 1
    device = "cuda" if on_gpu else "cpu"
    return PoolShape((device,) * workers, threads)


def _bundle(threads: int, *, on_gpu: bool) -> Resources:
    """Return the resources of one rank."""
    bundle = {"CPU": float(threads)}
    if on_gpu:
        bundle["GPU"] = 1.0
    return bundle


def _room(nodes: Sequence[Resources], bundle: Resources) -> int:
    """Return how many ranks fit on the nodes. On each node, the scarcest resource decides."""
    room = 0
    for node in nodes:
        room += min(int(node.get(name, 0) // amount) for name, amount in bundle.items())
    return room


def _answers(node: Node) -> bool:
    """Say whether Ray's own manager on a node still accepts a connection."""
    try:
        socket.create_connection((node["NodeManagerAddress"], node["NodeManagerPort"]), _NODE_PATIENCE).close()
    except OSError:
        return False
    return True


def _connected_to(address: str | None, pid: int) -> bool:
    """Say whether this is still the process `pid`, and it is still connected to that cluster.

    It must be asked before any cleaning up, because Ray's functions start a new cluster if there is none, as after the
    user's own shutdown or at exit.
    """
    return os.getpid() == pid and ray.is_initialized() and ray.get_runtime_context().gcs_address == address


def _release(group: Any, address: str, pid: int) -> None:
    if _connected_to(address, pid):
        ray.util.remove_placement_group(group)
