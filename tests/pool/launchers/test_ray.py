"""A real Ray cluster, on hosts made of network namespaces with no route out."""

import sys
import tempfile

import pytest

from benchmarks.hosts import Hosts
from tests.pool.launchers.job import Script, dynamics, in_batches, on_the_ranks

pytestmark = [pytest.mark.slow, pytest.mark.hosts]
pytest.importorskip("ray")  # importing it starts nothing


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory(prefix="ray") as folder:  # short, since it holds sockets
        yield folder


def test_a_cluster_through_a_lost_actor_a_lost_node_and_a_cut_link(pooled, tmp_path, scratch):
    """One story, since a cluster is slow to start. Three nodes have a core each, so one is spare."""
    expected = dynamics(pooled(workers=2, dtype="float32"), 100).positions.tolist()
    expected_in_batches = in_batches(pooled(workers=2, dtype="float32"))
    expected_on_the_ranks = on_the_ranks(pooled(workers=2, dtype="float32"))
    no_weights = {"GPCALC_CACHE": str(tmp_path / "empty"), "PIP_NO_INDEX": "1"}
    never_notices = {"RAY_health_check_failure_threshold": "1000"}  # so the pool must remember which nodes are gone
    with Hosts(3) as hosts:
        address = hosts.start_ray([1, 1, 1], scratch, no_weights | never_notices)
        script = Script(tmp_path, lambda *words, **options: hosts.start(0, sys.executable, *words, **options))
        script(f"import ray; ray.init(address={address!r}, _node_ip_address={hosts.addresses[0]!r})")

        for arguments, message in [
            ("workers=4", "4 ranks need 1 CPU each, but the Ray nodes in reach have 3 CPU in all, room for 3"),
            ("device='cuda'", "1 CPU and 1 GPU each, but the Ray nodes in reach have 3 CPU and 0 GPU"),
        ]:
            kind, text, _ = script.failure_of(f"gpcalc.GPCalculator(launcher='ray', {arguments}).start()")
            assert kind == "InputError" and message in text

        def occupied():
            pids = script("answer = [rank.pid for rank in calc.report().ranks]")
            return [host for host in range(3) if set(pids) & set(hosts.pids(host))]

        script("calc = gpcalc.GPCalculator(launcher='ray', workers=2, timeout=12)")
        script("assert_matches(REFERENCES / 'sevennet-0.extxyz', calc, 'float32')")
        assert len(occupied()) == 2 and not (tmp_path / "empty" / "models").exists()

        assert script("answer = on_the_ranks(calc)") == pytest.approx(expected_on_the_ranks, abs=1e-4)
        assert script("answer = in_batches(calc)") == expected_in_batches
        script("atoms = dynamics(calc, 30)")
        script("import psutil; psutil.Process(calc.report().ranks[1].pid).parent().kill()")
        script("dynamics(calc, 30, atoms)")
        lost = occupied()[-1]
        hosts.kill(lost)
        assert script(f"dynamics(calc, 40, atoms); answer = float(abs(atoms.positions - {expected}).max())") < 1e-4
        assert script("answer = calc.report().restarts") == script.errors.count("nothing was lost") == 2
        assert occupied() == [0, 3 - lost]

        hosts.cut(3 - lost)
        kind, text, seconds = script.failure_of("dynamics(calc, 5, atoms)")
        assert kind == "WorkerError" and "out of reach" in text and "cannot be replaced" in text and seconds < 12
        assert script("calc.close(); answer = ray.is_initialized()")
        assert script.finish() == 0


def test_with_no_cluster_the_example_starts_a_local_one():
    with Hosts(1) as hosts:
        code = "import ray, runpy; runpy.run_path('examples/on_ray.py'); print(ray.is_initialized())"
        run = hosts.start(0, sys.executable, "-c", code, environment={"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"})
        output, errors = run.communicate(timeout=300)
        assert run.returncode == 0, errors
        assert "steps 11," in output and output.split()[-1] == "False"


def test_a_local_cluster_listens_on_loopback_and_wants_a_token(tmp_path):
    lines = [
        "import os; del os.environ['RAY_AUTH_MODE'], os.environ['RAY_AUTH_TOKEN']",
        "import gpcalc; calc = gpcalc.GPCalculator(launcher='ray', workers=1).start()",
        "print('started', flush=True); input()",
    ]
    with Hosts(1, named=True) as hosts:  # by its name, Ray finds the host's outward address
        run = hosts.start(0, sys.executable, "-c", "\n".join(lines), environment={"HOME": str(tmp_path)})
        assert run.stdout.readline() == "started\n", run.stderr.read()
        assert set(hosts.listening(0)) <= {"127.0.0.1", "[::ffff:127.0.0.1]"} and hosts.listening(0)
        assert (tmp_path / ".ray" / "auth_token").stat().st_mode & 0o777 == 0o600
        run.communicate("\n", timeout=120)


def test_the_shape_of_a_pool_follows_the_nodes():
    from gpcalc import GPCalculator
    from gpcalc.pool.launchers.on_ray import _shape

    def shape(nodes, **arguments):
        devices, threads = _shape(GPCalculator(launcher="ray", **arguments)._engine.settings, nodes)
        return len(devices), devices[0], threads

    assert shape([{"CPU": 64}] * 3 + [{}]) == (48, "cpu", 4)
    assert shape([{"CPU": 64}, {"CPU": 16}], workers=5) == (5, "cpu", 16)
    assert shape([{"CPU": 64, "GPU": 4}] * 2 + [{"CPU": 8}]) == (8, "cuda", 16)
    assert shape([{"CPU": 8, "GPU": 4}], device="cpu", threads=2) == (4, "cpu", 2)
