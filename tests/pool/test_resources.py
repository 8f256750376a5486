import ctypes
import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpcalc import GPCalculator
from gpcalc.pool import budget
from gpcalc.runtime import resources, topology
from tests.helpers import copper, pids
from tests.toy_models import Toy

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 128-core machine whose control-group files the test writes. It has no sysfs until the test writes that."""
    monkeypatch.setattr(topology, "_SYSFS", tmp_path / "cpu")
    monkeypatch.setattr(topology, "_C_LIBRARY", SimpleNamespace())
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(128)), raising=False)
    for name in ("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"):
        monkeypatch.delenv(name, raising=False)

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return write


def test_defaults_fill_the_cores_and_no_more(host):
    choose = resources.choose_workers_and_threads
    assert [choose(None, None), choose(3, None), choose(None, 5), choose(200, None)] == [
        (16, 8),
        (3, 42),
        (25, 5),
        (200, 1),
    ]
    assert resources.cores_by_rank(2, 64) == [list(range(64)), list(range(64, 128))]
    assert resources.cores_by_rank(2, 1) == [[], []]


@pytest.mark.parametrize("limit", ["affinity", "slurm", "cgroup 1", "cgroup 2", "no affinity call"])
def test_two_cores_allowed_on_a_large_host(host, monkeypatch, limit):
    if limit == "affinity":
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {7, 9})
    elif limit == "slurm":
        monkeypatch.setenv("SLURM_CPUS_PER_TASK", "2")
    elif limit == "cgroup 1":
        quota = {"cpu,cpuacct/cpu.cfs_quota_us": 250000, "cpu,cpuacct/cpu.cfs_period_us": 100000}
        host({"membership": "3:cpu,cpuacct:/docker/abc\n"} | quota)
    elif limit == "cgroup 2":
        host({"membership": "0::/job/step\n", "job/step/cpu.max": "max 100000", "job/cpu.max": "200000 100000"})
    else:
        monkeypatch.delattr(os, "sched_getaffinity")
        monkeypatch.setattr(os, "cpu_count", lambda: 2)
    assert resources.choose_workers_and_threads(None, None) == (2, 1)


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used"),
    [("0::/job/step", "job", "max", "current"), ("4:memory:/job", "memory/job", "limit_in_bytes", "usage_in_bytes")],
)
def test_memory_under_a_cgroup_limit(host, membership, folder, limit, used):
    files = {limit: GIB, used: GIB * 3 // 4, "stat": f"anon 5\ninactive_file {GIB // 8}\n"}
    host({"membership": membership, "job/step/memory.max": "max"})
    host({f"{folder}/memory.{name}": text for name, text in files.items()})
    assert resources.available_memory() == GIB * 3 // 8


@pytest.mark.parametrize(
    ("gibibytes", "arguments", "expected"),
    [
        (64, {}, (16, 8)),
        (2, {}, (4, 32)),
        (0.4, {}, (1, 128)),
        (2, {"threads": 2}, (4, 2)),
        (2, {"workers": 8}, (8, 16)),
    ],
)
def test_memory_caps_the_default_number_of_workers(host, monkeypatch, gibibytes, arguments, expected):
    monkeypatch.setattr(budget, "available_memory", lambda: int(gibibytes * GIB))
    report = GPCalculator(device="cpu", **arguments).report()
    assert (len(report.ranks), report.threads) == expected


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="this system pins nothing to cores")
def test_the_current_core_is_the_one_that_the_thread_is_pinned_to():
    allowed = os.sched_getaffinity(0)
    try:
        for core in allowed:
            os.sched_setaffinity(0, {core})
            assert resources.current_core() == core
    finally:
        os.sched_setaffinity(0, allowed)


def write_sysfs(folder, nodes):
    """`nodes` lists the cores of each NUMA node, and each core lists its CPUs."""
    for number, node in enumerate(nodes):
        for core in node:
            for cpu in core:
                (folder / f"cpu{cpu}" / f"node{number}").mkdir(parents=True)
                (folder / f"cpu{cpu}" / "topology").mkdir()
                (folder / f"cpu{cpu}" / "topology" / "thread_siblings_list").write_text(",".join(map(str, core)) + "\n")


@pytest.fixture
def machine(host, tmp_path, monkeypatch):
    def describe(nodes, allowed=None):
        write_sysfs(tmp_path / "cpu", nodes)
        cpus = allowed or {cpu for node in nodes for core in node for cpu in core}
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: cpus)

    return describe


# Two NUMA nodes of four cores with two hyperthreads each, in three of the ways in which firmware numbers them.
SIBLINGS_APART = [[[0, 8], [1, 9], [2, 10], [3, 11]], [[4, 12], [5, 13], [6, 14], [7, 15]]]
SIBLINGS_ADJACENT = [[[0, 1], [2, 3], [4, 5], [6, 7]], [[8, 9], [10, 11], [12, 13], [14, 15]]]
NODES_IN_TURN = [[[0, 8], [2, 10], [4, 12], [6, 14]], [[1, 9], [3, 11], [5, 13], [7, 15]]]


@pytest.mark.parametrize("nodes", [SIBLINGS_APART, SIBLINGS_ADJACENT, NODES_IN_TURN])
def test_ranks_get_whole_cores_of_one_node(machine, nodes):
    machine(nodes)
    choose = resources.choose_workers_and_threads
    assert [choose(None, None), choose(2, None), choose(None, 2)] == [(8, 1), (2, 4), (4, 2)]
    assert (resources.usable_cores(), resources.usable_cpus()) == (8, 16)
    (a, b, c, d), (e, f, g, h) = nodes
    assert resources.cores_by_rank(8, 1) == [a, b, c, d, e, f, g, h]
    assert resources.cores_by_rank(4, 2) == [sorted(a + b), sorted(c + d), sorted(e + f), sorted(g + h)]
    assert resources.cores_by_rank(2, 3) == [sorted(a + b + c + d), sorted(e + f + g + h)]
    assert resources.cores_by_rank(1, 8) == [list(range(16))]
    assert resources.cores_by_rank(2, 2) == [[], []]  # another such pool would fit


@pytest.mark.parametrize("nodes", [SIBLINGS_APART, SIBLINGS_ADJACENT, NODES_IN_TURN])
def test_hyperthreads_are_used_on_request(machine, nodes):
    machine(nodes)
    choose = resources.choose_workers_and_threads
    assert [choose(16, None), choose(None, 16), choose(8, 2), choose(5, 7)] == [(16, 1), (1, 16), (8, 2), (5, 7)]
    cores = nodes[0] + nodes[1]
    assert resources.cores_by_rank(8, 2) == cores
    assert resources.cores_by_rank(16, 1) == [[cpu] for core in cores for cpu in core]
    assert resources.cores_by_rank(12, 1) == [[]] * 12
    assert resources.cores_by_rank(5, 7) == [[]] * 5


def test_an_affinity_of_whole_and_half_cores(machine):
    machine(SIBLINGS_APART, allowed={3, 11, 2, 12, 13, 5})
    assert resources.choose_workers_and_threads(None, None) == (4, 1)
    assert resources.cores_by_rank(2, 2) == [[2, 3, 11], [5, 12, 13]]


@pytest.mark.parametrize(("cpus", "cores"), [(3, 3), (8, 8), (12, 8)])
def test_a_quota_is_spent_on_physical_cores(machine, host, cpus, cores):
    machine(SIBLINGS_ADJACENT)
    host({"membership": "0::/job\n", "job/cpu.max": f"{cpus}00000 100000"})
    assert resources.choose_workers_and_threads(None, None) == (cores, 1)


@pytest.mark.parametrize(
    ("sizes", "fitting", "expected", "across_nodes"),
    [
        ([26, 26], 16, (12, 4), 0),  # a thirteenth would lie across the nodes
        ([22, 22], 16, (14, 3), 0),
        ([16] * 8, 16, (16, 8), 0),
        ([16] * 8, 2, (2, 64), 2),  # memory allows fewer ranks than there are nodes
        ([24, 24], 3, (3, 16), 1),  # leaving one out would idle a third of the cores
    ],
)
def test_default_ranks_on_large_machines(machine, sizes, fitting, expected, across_nodes):
    machine([[[100 * node + core] for core in range(size)] for node, size in enumerate(sizes)])
    assert resources.choose_workers_and_threads(None, None, fitting) == expected
    shares = resources.cores_by_rank(*expected)
    assert min(map(len, shares)) >= expected[1]
    assert sum(len({cpu // 100 for cpu in share}) > 1 for share in shares) == across_nodes


@given(st.lists(st.integers(1, 12), min_size=1, max_size=5), st.data())
def test_any_nodes_are_shared_out_with_the_fewest_ranks_across_them(sizes, data):
    nodes = [[[100 * node + core, 100 * node + core + 50] for core in range(size)] for node, size in enumerate(sizes)]
    threads = data.draw(st.integers(1, sum(sizes)))
    ranks = data.draw(st.integers(1, sum(sizes) // threads))
    shares = topology.share_out(nodes, ranks, threads)
    cpus = [cpu for share in shares for cpu in share]
    assert len(shares) == ranks and len(cpus) == len(set(cpus))
    for share in shares:
        first_siblings = [cpu for cpu in share if cpu % 100 < 50]
        assert len(first_siblings) >= threads
        assert set(share) == {cpu + offset for cpu in first_siblings for offset in (0, 50)}
    within_one = sum(len({cpu // 100 for cpu in share}) == 1 for share in shares)
    assert within_one == min(ranks, sum(size // threads for size in sizes))


@pytest.mark.parametrize(
    ("settings", "cores"),
    [
        ({"hw.perflevel0.physicalcpu": 8, "hw.perflevel1.physicalcpu": 4, "hw.physicalcpu": 12}, 8),
        ({"hw.physicalcpu": 6}, 6),  # an older macOS, on an Intel CPU with hyperthreads
        ({}, 12),
    ],
)
def test_a_mac_counts_its_performance_cores(host, monkeypatch, settings, cores):
    pointer = ctypes.POINTER

    @ctypes.CFUNCTYPE(
        ctypes.c_int, ctypes.c_char_p, ctypes.c_void_p, pointer(ctypes.c_size_t), ctypes.c_void_p, ctypes.c_size_t
    )
    def sysctlbyname(name, value, size, new_value, new_size):
        if name.decode() not in settings or size[0] < 4 or new_value or new_size:
            return -1
        ctypes.c_int32.from_address(value).value = settings[name.decode()]
        return 0

    monkeypatch.setattr(topology, "_C_LIBRARY", SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.delattr(os, "sched_getaffinity")
    monkeypatch.setattr(os, "cpu_count", lambda: 12)
    assert resources.choose_workers_and_threads(None, None) == (cores, 1)
    assert resources.choose_workers_and_threads(12, None) == (12, 1)
    assert resources.usable_cpus() == 12
    assert resources.cores_by_rank(cores, 1) == [[]] * cores


@pytest.fixture
def two_cpus():
    if resources.usable_cpus() < 2 or not resources.allowed_cores():
        pytest.skip("it needs Linux and two CPUs")
    allowed = resources.allowed_cores()
    os.sched_setaffinity(0, allowed[:2])
    yield allowed[:2]
    os.sched_setaffinity(0, allowed)


@pytest.mark.slow
@pytest.mark.parametrize("siblings", [True, False], ids=["one core", "two nodes"])
def test_every_thread_of_a_real_rank_is_pinned(two_cpus, tmp_path, monkeypatch, siblings):
    first, second = two_cpus
    write_sysfs(tmp_path, [[[first, second]]] if siblings else [[[first]], [[second]]])
    monkeypatch.setattr(topology, "_SYSFS", tmp_path)
    with GPCalculator(Toy(), device="cpu") as calc:
        calc.get_forces(copper(2))
        assert calc.report().threads == 1
        for pid, cpus in zip(pids(calc), [{first, second}] if siblings else [{first}, {second}], strict=True):
            threads = os.listdir(f"/proc/{pid}/task")
            assert len(threads) > 1
            assert all(os.sched_getaffinity(int(thread)) == cpus for thread in threads)
