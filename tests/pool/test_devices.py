"""Which rank gets which device, and which transport joins them."""

import pytest

from gpcalc import GPCalculator, GPCalcWarning, InputError
from gpcalc.pool import gpus
from gpcalc.pool.budget import MemoryBudget, Sizes
from gpcalc.pool.launchers import attached, local
from gpcalc.pool.launchers.base import Vitals
from gpcalc.pool.launchers.cluster_job import ClusterJob
from gpcalc.pool.launchers.tasks import Task
from gpcalc.protocol.messages import BytesPer, Gpu, Ready
from gpcalc.rank import nccl


def devices(monkeypatch, count, **arguments):
    monkeypatch.setattr(local, "visible_gpus", lambda: (count, "" if count else "this build of torch has no CUDA"))
    return [rank.device for rank in GPCalculator(**arguments).report().ranks]


def test_ranks_take_the_gpus_in_turn(monkeypatch):
    assert devices(monkeypatch, 2) == devices(monkeypatch, 2, device="cuda") == ["cuda:0", "cuda:1"]
    assert devices(monkeypatch, 2, workers=3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert devices(monkeypatch, 4, device="cuda:2") == ["cuda:2"]
    assert devices(monkeypatch, 4, device=["cuda:3", "cpu"]) == ["cuda:3", "cpu"]
    assert devices(monkeypatch, 2, device="cpu", workers=1) == devices(monkeypatch, 0, workers=1) == ["cpu"]
    with pytest.raises(InputError, match="'cuda' is absent: this build of torch has no CUDA"):
        devices(monkeypatch, 0, device="cuda")
    with pytest.raises(InputError, match="'cuda:2' is absent: the last visible GPU is cuda:1"):
        devices(monkeypatch, 2, device="cuda:2")


@pytest.fixture
def torch_that(monkeypatch, tmp_path):
    """A host with a driver, whose search for GPUs imports a torch with the given `is_available`."""

    def make(body):
        (tmp_path / "torch.py").write_text(
            "import os, time, warnings\nclass version: cuda = '13.0'\n"
            f"class cuda:\n    def is_available(): {body}\n    def device_count(): return 1"
        )

    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(gpus.ctypes, "CDLL", lambda name: None)
    gpus._look.cache_clear()
    yield make
    gpus._look.cache_clear()


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("warnings.warn('CUDA initialization: The NVIDIA driver on your system is too old')", "driver .* is too old"),
        ("raise ImportError('libcudnn.so.9: cannot open')", "libcudnn.so.9"),
        ("os._exit(3)", "exit status 3"),
        ("time.sleep(30)", "no answer in 0.1 s"),
    ],
)
def test_auto_warns_when_the_search_for_gpus_fails(monkeypatch, torch_that, body, cause):
    torch_that(body)
    if "sleep" in body:
        monkeypatch.setattr(gpus, "_PATIENCE", 0.1)
    with pytest.warns(GPCalcWarning, match=f"the ranks use the CPU, because on this host .*{cause}"):
        assert local._devices("auto") == ("cpu",)
    with pytest.warns(GPCalcWarning, match=cause):
        assert attached._devices([Task.here(ClusterJob())], "auto") == ("cpu",)
    with pytest.raises(InputError, match=cause):
        local._devices("cuda")


@pytest.mark.filterwarnings("error")
def test_auto_is_silent_on_a_host_that_has_only_the_driver(torch_that):
    torch_that("return False")
    assert local._devices("auto") == ("cpu",)


@pytest.mark.slow
def test_a_rank_refuses_a_gpu_that_its_host_lacks(monkeypatch):
    monkeypatch.setattr(local, "visible_gpus", lambda: (99, ""))
    with pytest.raises(InputError, match="'cuda:98' is absent on a rank's host"):
        GPCalculator(device=["cpu", "cuda:98"]).start()


def test_nccl_joins_only_distinct_gpus():
    assert [*map(nccl.nccl_suits, (["a", "b"], ["a", "b", "a"], ["a", ""], ["a"]))] == [True, False, False, False]


def test_the_fullest_gpu_sets_the_limit():
    class Roomy:
        host = ""

        def vitals(self, _):
            return Vitals(available_memory=2**40)

    cards = [Gpu("a", 2**30), Gpu("a", 2**30), Gpu("b", 2**33)]
    readies = [Ready(5, None, (1,), (), BytesPer(2**20, 0, 0), BytesPer(0, 0, 0), gpu) for gpu in cards]
    budget = MemoryBudget(readies, [Roomy()] * 3, savings=[])
    budget.check_step(Sizes(1536, ghosts=0, edges=0))
    with pytest.raises(InputError, match=r"only 1\.50 GiB is available on the GPUs"):
        budget.check_step(Sizes(1537, ghosts=0, edges=0))
