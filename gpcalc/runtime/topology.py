"""Which of a machine's CPUs belong together.

A *CPU* is what the system gives a number and runs a thread on. A physical *core* has one CPU, or with hyperthreading
several, which share its arithmetic units. A *NUMA node* is a group of cores with memory of their own, which the other
cores reach more slowly. Numbers say nothing of either: a core's CPUs may be 0 and 1, or 0 and 64.
"""

import ctypes
from collections.abc import Iterable
from pathlib import Path

Core = list[int]  # its CPUs
Node = list[Core]

_SYSFS = Path("/sys/devices/system/cpu")
_C_LIBRARY = ctypes.PyDLL(None)


def numa_nodes(cpus: Iterable[int]) -> list[Node]:
    """Group CPUs by NUMA node and by core. Where Linux does not say, each is a core, and all are in one node."""
    nodes: dict[str, dict[str, Core]] = {}
    for cpu in cpus:
        folder = _SYSFS / f"cpu{cpu}"
        try:
            siblings = (folder / "topology" / "thread_siblings_list").read_text()  # the same text for all of them
        except OSError:
            siblings = ""
        node = "".join(link.name for link in folder.glob("node[0-9]*"))
        cores = nodes.setdefault(node, {})
        cores.setdefault(siblings.strip() or str(cpu), []).append(cpu)
    return [list(cores.values()) for cores in nodes.values()]


def performance_cores() -> int | None:
    """Return how many physical cores of its fastest kind a Mac has, or None on another system.

    Every rank gets the same work, so one on an efficiency core would hold up all the others.
    """
    if not hasattr(_C_LIBRARY, "sysctlbyname"):
        return None
    for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):  # macOS knows the first from version 12 on
        count = ctypes.c_int(0)
        size = ctypes.c_size_t(ctypes.sizeof(count))
        failed = _C_LIBRARY.sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t(0))
        if not failed:
            return count.value
    return None


def share_out(nodes: list[Node], ranks: int, threads: int) -> list[list[int]]:
    """Return each rank's CPUs: those of at least `threads` whole cores, of which there must be enough.

    As many ranks as possible lie within one node. Consecutive ranks, which own neighbouring atoms, lie side by side.
    """
    ranks_in_node = [0] * len(nodes)
    for _ in range(min(ranks, ranks_within_nodes(nodes, threads))):
        cores_for_each = [len(node) / (count + 1) for node, count in zip(nodes, ranks_in_node, strict=True)]
        ranks_in_node[cores_for_each.index(max(cores_for_each))] += 1
    ranks_across_nodes = ranks - sum(ranks_in_node)

    shares = []
    left_over: list[Core] = []
    for node, count in zip(nodes, ranks_in_node, strict=True):
        taken = count * threads if ranks_across_nodes else len(node)
        shares += _divide(node[:taken], count)
        left_over += node[taken:]
    return shares + _divide(left_over, ranks_across_nodes)


def ranks_within_nodes(nodes: list[Node], threads: int) -> int:
    """Return how many ranks can have a core for each thread, with all of a rank's cores in one node."""
    return sum(len(node) // threads for node in nodes)


def _divide(cores: list[Core], parts: int) -> list[list[int]]:
    """Cut the cores into nearly equal parts, and return the CPUs of each."""
    shares = []
    for part in range(parts):
        own = cores[len(cores) * part // parts : len(cores) * (part + 1) // parts]
        shares.append(sorted(cpu for core in own for cpu in core))
    return shares
