"""The cores and memory that this process may really use.

In a container or a cluster job these are less than the machine has. Linux sets such limits through control groups
(cgroups), whose files have other names in version 1 than in version 2. Both are read here.
"""

import ctypes
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpcalc.runtime.topology import numa_nodes, performance_cores, ranks_within_nodes, share_out

MOST_DEFAULT_RANKS = 16  # each costs a few hundred MB, so further cores become threads
_LEAST_SHARE_KEPT = 7 / 8  # of the default ranks, when some are left out to keep the others within NUMA nodes
_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_C_LIBRARY = ctypes.PyDLL(None)


def allowed_cores() -> list[int]:
    """Return the CPUs that this process may run on, hyperthreads too. There are none where the system does not say."""
    if not hasattr(os, "sched_getaffinity"):
        return []
    return sorted(os.sched_getaffinity(0))


def current_core() -> int | None:
    """Return the core on which this thread runs at the moment, or None where the system does not say."""
    if not hasattr(_C_LIBRARY, "sched_getcpu"):
        return None
    return _C_LIBRARY.sched_getcpu()


def slurm_cores() -> tuple[int, int]:
    """Return the cores that SLURM has granted to each of its tasks, and to all on this host. Zero means unknown."""

    def count(name: str) -> int:
        text = os.environ.get(name, "")
        return int(text) if text.isdigit() else 0

    return count("SLURM_CPUS_PER_TASK"), count("SLURM_CPUS_ON_NODE")


def usable_cpus() -> int:
    """Return the least of the allowed CPUs, any cgroup's quota, and what SLURM has granted.

    Hyperthreads and efficiency cores count here, so it is the most threads that can run at once.
    """
    limits = [len(allowed_cores()) or os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _core_quota(folder)
        if quota is not None:
            limits.append(quota)
    granted_to_task, granted_on_host = slurm_cores()
    if granted := granted_to_task or granted_on_host:
        limits.append(granted)
    return max(min(limits), 1)


def usable_cores() -> int:
    """Return how many threads can run at full speed: each on a physical core, and none on a Mac's efficiency cores."""
    cpus = usable_cpus()
    allowed_physical = sum(len(node) for node in numa_nodes(allowed_cores()))
    return min(allowed_physical or performance_cores() or cpus, cpus)


def choose_workers_and_threads(workers: int | None, threads: int | None, fitting: int = sys.maxsize) -> tuple[int, int]:
    """Fill in whichever of `workers` and `threads` is None, so that together they fill the usable cores.

    By default there are no more workers than are `fitting` in memory. The cores that this leaves become threads.
    """
    cores = usable_cores()
    if workers is not None:
        return workers, threads or max(cores // workers, 1)

    cores_for_each = threads or math.ceil(cores / min(MOST_DEFAULT_RANKS, fitting))
    workers = min(max(cores // cores_for_each, 1), fitting)
    threads = threads or cores // workers
    # A rank that lies across NUMA nodes would set the pace, so a few such ranks are left out.
    within_nodes = ranks_within_nodes(numa_nodes(allowed_cores()), threads)
    if _LEAST_SHARE_KEPT * workers <= within_nodes < workers:
        workers = within_nodes
    return workers, threads


def cores_by_rank(workers: int, threads: int) -> list[list[int]]:
    """Return the CPUs to pin each rank to, or empty lists for a pool that is better left to the scheduler.

    Ranks wake each other often, so the scheduler tends to stack them on one core, and it moves them away from their
    memory. A pool that leaves room for another like it is not pinned, because that one would choose the same cores.
    """
    allowed = allowed_cores()
    nodes = numa_nodes(allowed)
    cores = sum(len(node) for node in nodes)
    if cores / 2 < workers * threads <= cores:
        return share_out(nodes, workers, threads)
    if workers * threads == len(allowed):  # every hyperthread then stands for a core, next to its siblings
        hyperthreads = [[[cpu] for core in node for cpu in core] for node in nodes]
        return share_out(hyperthreads, workers, threads)
    return [[] for _ in range(workers)]


def available_memory() -> int:
    """Return the bytes that can be taken without swapping, and without meeting any cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        left = _memory_left(folder)
        if left is not None:
            limits.append(left)
    return max(min(limits), 0)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's control group and of its ancestors, since each may set a limit.

    A line of the membership file is "number:controllers:group". Version 2 has one line, which names no controllers.
    """
    for line in _words(_MEMBERSHIP):
        _, _, rest = line.partition(":")
        controllers, _, group = rest.partition(":")
        if group and (controllers == "" or controller in controllers.split(",")):
            relative = Path(group.lstrip("/"))
            for ancestor in (relative, *relative.parents):
                yield _CGROUPS / controllers / ancestor


def _core_quota(folder: Path) -> int | None:
    """Return how many whole cores' worth of time a control group may use, or None if it has no quota."""
    words = _words(folder / "cpu.max")
    if not words:
        words = _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
    if len(words) != 2:
        return None
    quota, period = words  # it may run for `quota` microseconds in every `period`
    if not quota.isdigit():  # "max" or -1
        return None
    return int(quota) // int(period)


def _memory_left(folder: Path) -> int | None:
    """Return the bytes that a control group can still take, or None if it has no limit."""
    limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
    used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
    names_and_values = _words(folder / "memory.stat")
    statistics = dict(zip(names_and_values[::2], names_and_values[1::2], strict=False))
    try:
        left = int(limit[0]) - int(used[0])
        # Cached files count as used, but the system drops them when it needs the room. In version 1, only the
        # "total_" figures include the groups below this one.
        for name in ("inactive_file", "active_file"):
            left += int(statistics.get(f"total_{name}", statistics.get(name, 0)))
    except (IndexError, ValueError):  # there are no such files, or the limit is "max"
        return None
    return left


def _words(path: Path) -> list[str]:
    """Return the words of a file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []
