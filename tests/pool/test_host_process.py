"""Living in the user's process: scripts, threads, forks, exits and other launchers' variables."""

import gc
import ipaddress
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from jupyter_client import KernelManager

from gpcalc import GPCalculator, GPCalcWarning
from gpcalc.catalogue.entries import find_entry
from gpcalc.catalogue.source import resolve_model
from tests.helpers import CHECKOUT, copper, output_of, pids, running, start_python, wait_until
from tests.toy_models import Toy, dense_toy_results

SCRIPT = """
    import sys
    print("user code")
    from ase.build import bulk
    from gpcalc import GPCalculator
    atoms = bulk("Cu")
    atoms.calc = GPCalculator(workers=2)
    print(round(atoms.get_potential_energy()), "torch" in sys.modules)
    print(*(rank.pid for rank in atoms.calc.report().ranks))
"""


@pytest.mark.parametrize(
    "way", ["file", pytest.param("stdin", marks=pytest.mark.slow), pytest.param("-c", marks=pytest.mark.slow)]
)
def test_user_code_runs_once_and_leaves_no_rank(tmp_path, way):
    code = textwrap.dedent(SCRIPT)
    (tmp_path / "job.py").write_text(code)
    arguments = {"file": ["job.py"], "stdin": [], "-c": ["-c", code]}[way]
    done = subprocess.run([sys.executable, *arguments], input=code, cwd=tmp_path, capture_output=True, text=True)
    *lines, ranks = done.stdout.splitlines()
    assert (lines, done.stderr) == (["user code", "-4 False"], "")
    assert not any(running(int(pid)) for pid in ranks.split())


@pytest.mark.slow
def test_a_model_defined_in_main_leaves_the_callers_state_alone():
    code = """
        import os, pickle, random, signal, numpy, torch, torch.distributed
        from ase.build import molecule
        from gpcalc import GPCalculator, WorkerError

        class Springs(torch.nn.Module):
            cutoff, elements = 2.0, (1,)
            def forward(self, graph):
                if graph.total_atoms == 1:
                    return torch.zeros(3, 3)
                return torch.zeros(graph.owned).index_add(0, graph.receivers, graph.vectors.square().sum(1))

        def state():
            return (
                torch.get_default_dtype(), torch.get_num_threads(), torch.get_rng_state().tolist(), random.getstate(),
                pickle.dumps(numpy.random.get_state()), dict(os.environ), torch.distributed.is_initialized(),
                [signal.getsignal(number) for number in signal.valid_signals()], os.getcwd(),
            )

        before, pair = state(), molecule("H2")
        calc = GPCalculator(Springs(), workers=2, dtype=torch.float64)
        assert abs(calc.get_potential_energy(pair) - 2 * pair.get_distance(0, 1) ** 2) < 1e-12
        try:
            calc.get_potential_energy(molecule("H"))
        except WorkerError as error:
            print("one energy per owned atom" in str(error), state() == before)
    """
    assert output_of(start_python(code)).split() == ["True", "True"]


@pytest.mark.parametrize("platform", ["this", pytest.param("without F_SETSIG", marks=pytest.mark.slow)])
def test_nothing_outlives_a_driver_killed_in_mid_step(tmp_path, platform):
    marker, temporary, site = tmp_path / "marker", tmp_path / "tmp", tmp_path / "site"
    temporary.mkdir(), site.mkdir()
    if platform != "this":
        removals = ["fcntl.F_SETSIG", "os.memfd_create", "os.sched_getaffinity", "mmap.MADV_HUGEPAGE"]
        lines = [f"vars({name.split('.')[0]}).pop({name.split('.')[1]!r}, None)" for name in removals]
        (site / "sitecustomize.py").write_text("\n".join(["import fcntl, mmap, os", *lines]))
    code = f"""
        from gpcalc import GPCalculator
        from tests.helpers import copper
        from tests.toy_models import Toy
        atoms, calc = copper(3), GPCalculator(Toy(), workers=2)
        calc.get_forces(atoms)
        atoms.info["do"] = ("hang", {str(marker)!r})
        calc.get_forces(atoms)
    """
    with start_python(code, env=os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(site)}) as driver:
        try:
            wait_until(marker.exists)
            ranks = psutil.Process(driver.pid).children(recursive=True)
            named_memory = [m.path for rank in ranks for m in getattr(rank, "memory_maps", list)() if "/shm/" in m.path]
            if platform == "this" and sys.platform == "linux":
                ranks[0].send_signal(signal.SIGSTOP)
        finally:
            driver.kill()
    assert len(ranks) == 2 and named_memory == []
    wait_until(lambda: not any(running(rank.pid) for rank in ranks))
    assert list(temporary.iterdir()) == []


@pytest.mark.slow
def test_a_fork_leaves_the_parents_pool_alone():
    code = """
        import os, sys, warnings
        from ase.build import bulk
        from gpcalc import GPCalculator, GPCalcWarning
        warnings.simplefilter("error", GPCalcWarning)
        calc = GPCalculator(workers=1).start()
        for child_computes in (False, True):
            if (child := os.fork()) == 0:
                if child_computes:
                    print(calc.get_potential_energy(bulk("Cu")), flush=True)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
        print(calc.get_potential_energy(bulk("Cu")))
    """
    child, parent = output_of(start_python(code)).split()
    assert child == parent


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_threads_take_turns_on_a_pool_whose_creator_has_ended():
    with ThreadPoolExecutor(1) as creator:
        calc = creator.submit(lambda: GPCalculator(Toy(), workers=2, dtype="float64").start()).result()
    systems = [copper(1), copper(2)] * 20
    with calc, ThreadPoolExecutor(2) as threads:
        found = list(threads.map(calc.get_forces, systems))
    for atoms, forces in zip(systems, found, strict=True):
        np.testing.assert_allclose(forces, dense_toy_results(atoms)["forces"], atol=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize("times", [2, 20])
def test_dropped_calculators_release_their_ranks_and_descriptors(times):
    atoms, started, me = copper(1), [], psutil.Process()
    gc.collect()
    descriptors = me.num_fds()
    gc.disable()  # it must not take a collection
    try:
        for _ in range(times):
            atoms.calc = GPCalculator(Toy(), workers=2 if times == 2 else 1)
            assert not any(map(running, started))
            atoms.get_forces()
            started += pids(atoms.calc)
        atoms.calc = None
        assert not any(map(running, started)) and me.num_fds() == descriptors
    finally:
        gc.enable()


@pytest.mark.slow
def test_another_launchers_variables_are_not_adopted_and_ranks_listen_on_loopback(monkeypatch):
    variables = {"RANK": "3", "WORLD_SIZE": "8", "MASTER_PORT": "1", "SLURM_PROCID": "3", "GLOO_SOCKET_IFNAME": "ib0"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.warns(GPCalcWarning, match="WORLD_SIZE=8.*its own pool"):
        calc = GPCalculator(Toy(), workers=2, dtype="float64").start()
    with calc:
        assert calc.get_potential_energy(copper(2)) == pytest.approx(dense_toy_results(copper(2))["energy"])
        sockets = [found for pid in pids(calc) for found in psutil.Process(pid).net_connections("inet")]
        assert sockets and all(ipaddress.ip_address(found.laddr.ip).is_loopback for found in sockets)
        assert all("RANK" not in psutil.Process(pid).environ() for pid in pids(calc))
    assert not any(map(running, pids(calc)))


@pytest.mark.slow
def test_many_pools_share_a_cold_cache(tmp_path):
    environment = os.environ | {"GPCALC_CACHE": str(tmp_path), "GPCALC_MODELS": ""}
    drivers = [start_python(SCRIPT, env=environment) for _ in range(3)]
    assert [output_of(driver).splitlines()[1] for driver in drivers] == ["-4 False"] * 3
    made = list(tmp_path.rglob("*"))
    assert not [path for path in made if "partial" in path.name]
    assert made and all(path.stat().st_mode & 0o077 == 0 for path in made)


@pytest.mark.slow
def test_with_no_writable_cache_and_no_network(tmp_path):
    (tmp_path / find_entry("sevennet-0").filename).write_bytes(resolve_model("sevennet-0").content)
    (tmp_path / "home").touch()  # unlike permission bits, a file in the way stops root too
    variables = {"HOME": str(tmp_path / "home"), "GPCALC_MODELS": str(tmp_path), "PIP_NO_INDEX": "1"}
    environment = os.environ | variables | {"GPCALC_CACHE": "", "XDG_CACHE_HOME": ""}
    assert output_of(start_python(SCRIPT, env=environment)).splitlines()[1] == "-4 False"


@pytest.mark.slow
def test_a_notebook_runs_cells_once_and_can_be_interrupted_and_restarted(tmp_path):
    manager = KernelManager(kernel_name="python3", ip="127.0.0.1")
    manager.start_kernel(cwd=CHECKOUT)
    client, marker, printed = manager.client(), tmp_path / "marker", []

    def run(cell):
        def collect(message):
            printed.extend(message["content"].get("text", "").split())

        return client.execute_interactive(cell, output_hook=collect, timeout=200)["content"].get("ename")

    try:
        client.start_channels()
        client.wait_for_ready(60)
        setup = "from tests.toy_models import *; from tests.helpers import *; from gpcalc import GPCalculator"
        assert run(f"{setup}\nclass InCell(Toy): pass\nprint('once')") is None
        assert run("atoms = copper(2); atoms.calc = GPCalculator(InCell(), workers=2, dtype='float64')") is None
        threading.Thread(target=lambda: (wait_until(marker.exists), manager.interrupt_kernel())).start()
        assert run(f"atoms.info['do'] = ('hang', {str(marker)!r}); atoms.get_forces()") == "KeyboardInterrupt"
        assert run("atoms.info.clear(); print(atoms.get_potential_energy(), *pids(atoms.calc))") is None
        marker.unlink()
        client.execute(f"atoms.info['do'] = ('hang', {str(marker)!r}); atoms.get_forces()")
        wait_until(marker.exists)
        manager.restart_kernel(now=True)
        wait_until(lambda: not any(running(int(pid)) for pid in printed[2:]))
        client.wait_for_ready(60)
        assert run(f"{setup}\ncalc = GPCalculator(Toy(), workers=1).start(); print(*pids(calc))") is None
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    once, energy, *ranks = printed
    assert once == "once" and float(energy) == pytest.approx(dense_toy_results(copper(2))["energy"], abs=1e-9)
    wait_until(lambda: not any(running(int(pid)) for pid in ranks))
