import os

import pytest

from gpcalc import GPCalculator
from gpcalc.pool import budget
from gpcalc.runtime import resources

GIB = 2**30


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A 128-core machine whose control-group files the test writes."""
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
