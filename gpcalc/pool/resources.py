"""The cores and memory that this process may really use."""

import contextlib
import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS, _MEMBERSHIP = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
MOST_DEFAULT_RANKS = 16  # each costs a few hundred MB, so further cores become threads


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's control group and its ancestors, version 1 or 2. Each may set a limit."""
    for line in " ".join(_words(_MEMBERSHIP)).split():
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if group and (not controllers or controller in controllers.split(",")):
            relative = Path(group.lstrip("/"))
            yield from (_CGROUPS / controllers / part for part in (relative, *relative.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def allowed_cores() -> list[int]:
    """Empty where the system does not say."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []


def usable_cores() -> int:
    limits = [len(allowed_cores()) or os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        quota = _words(folder / "cpu.max") or _words(folder / "cpu.cfs_quota_us") + _words(folder / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            limits.append(int(quota[0]) // int(quota[1]))
    granted = os.environ.get("SLURM_CPUS_PER_TASK") or os.environ.get("SLURM_CPUS_ON_NODE", "")
    if granted.isdigit():
        limits.append(int(granted))
    return max(min(limits), 1)


def choose_workers_and_threads(workers: int | None, threads: int | None, fitting: int = sys.maxsize) -> tuple[int, int]:
    """By default no more workers than are `fitting` in memory. The cores that this frees become threads."""
    cores = usable_cores()
    if workers is None:
        cores_for_each = threads or math.ceil(cores / min(MOST_DEFAULT_RANKS, fitting))
        workers = min(max(cores // cores_for_each, 1), fitting)
    return workers, threads or max(cores // workers, 1)


def available_memory() -> int:
    """Bytes that can be taken without swapping or meeting a cgroup's limit."""
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        limit = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        used = _words(folder / "memory.current") or _words(folder / "memory.usage_in_bytes")
        statistics = _words(folder / "memory.stat")
        counts = dict(zip(statistics[::2], statistics[1::2], strict=False))
        with contextlib.suppress(IndexError, ValueError):  # no such files, or the limit is "max"
            page_cache = sum(int(counts.get(f"total_{k}", counts.get(k, 0))) for k in ("inactive_file", "active_file"))
            limits.append(int(limit[0]) - int(used[0]) + page_cache)
    return max(min(limits), 0)


def cores_by_rank(workers: int, threads: int) -> list[list[int]]:
    """Cores to pin each rank to, if the pool exactly fills those allowed; otherwise none.

    Ranks wake each other often, so the scheduler tends to stack them on one core. A pool that leaves cores
    free is not pinned, because another pool would choose the same ones.
    """
    allowed = allowed_cores()
    if workers * threads != len(allowed):
        allowed = []
    return [allowed[rank * threads : (rank + 1) * threads] for rank in range(workers)]
