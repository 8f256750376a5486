"""Which rank gets which device, and which transport joins them."""

import pytest

from gpcalc import GPCalculator, InputError
from gpcalc.pool.budget import MemoryBudget, Sizes
from gpcalc.pool.launchers import local
from gpcalc.pool.launchers.base import Vitals
from gpcalc.protocol.messages import BytesPer, Gpu, Ready
from gpcalc.rank import nccl


def devices(monkeypatch, gpus, **arguments):
    monkeypatch.setattr(local, "visible_gpus", lambda: (gpus, "" if gpus else "this build of torch has no CUDA"))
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

    gpus = [Gpu("a", 2**30), Gpu("a", 2**30), Gpu("b", 2**33)]
    readies = [Ready(5, None, (1,), (), BytesPer(2**20, 0, 0), BytesPer(0, 0, 0), gpu) for gpu in gpus]
    budget = MemoryBudget(readies, [Roomy()] * 3, savings=[])
    budget.check_step(Sizes(1536, ghosts=0, edges=0))
    with pytest.raises(InputError, match=r"only 1\.50 GiB is available on the GPUs"):
        budget.check_step(Sizes(1537, ghosts=0, edges=0))
