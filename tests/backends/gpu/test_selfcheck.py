"""What the check of a kernel concludes, and the compiling of kernels once for a host."""

import os
import threading
import time

import pytest
import torch

from gpcalc.backends.gpu import selfcheck
from gpcalc.kernels.gpu import building, compiler
from gpcalc.kernels.gpu.multiply import generate_multiply
from tests.helpers import output_of, start_python


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    monkeypatch.setattr(selfcheck, "_verdicts", {})


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("no room"),
        MemoryError(),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_running_out_of_memory_does_not_condemn_a_kernel(error):
    errors = [error]

    def trial(form):
        if form == "fused" and errors:
            raise errors.pop()
        return [torch.ones(2)]

    with pytest.raises(type(error)):
        selfcheck.checked("test", None, "fused", "plain", trial)
    assert selfcheck.checked("test", None, "fused", "plain", trial) == "fused"


def test_both_forms_are_tried_at_full_precision():
    seen = []

    def trial(form):
        seen.append(torch.get_float32_matmul_precision())
        return [torch.ones(2)]

    torch.set_float32_matmul_precision("high")
    try:
        selfcheck.checked("test", None, "fused", "plain", trial)
        assert seen == ["highest", "highest"] and torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_kernels_compile_side_by_side_and_their_errors_reach_the_caller(monkeypatch):
    monkeypatch.setattr(building, "usable_cores", lambda: 2)
    building._threads.cache_clear()
    both = threading.Barrier(2, timeout=30)
    started = [building.start_once_on_this_host(f"test-{os.getpid()}-{name}", both.wait) for name in "ab"]
    assert sorted(outcome.result() for outcome in started) == [0, 1]
    with pytest.raises(ZeroDivisionError):
        building.start_once_on_this_host(f"test-{os.getpid()}-c", lambda: 1 / 0).result()


def test_the_processes_of_a_host_compile_each_kernel_once(tmp_path):
    """A file for each kernel stands for Triton's cache."""
    code = f"""
        import pathlib, tempfile, time
        from gpcalc.kernels.gpu.building import start_once_on_this_host
        folder = pathlib.Path({str(tmp_path)!r})
        tempfile.tempdir = str(folder)

        def build(name):
            if not (folder / name).exists():
                time.sleep(0.1)
                (folder / name).touch()
                print(name)

        while time.time() < {time.time() + 1}:
            time.sleep(0.01)
        for outcome in [start_once_on_this_host(name, lambda name=name: build(name)) for name in "abcdef"]:
            outcome.result()
    """
    outputs = map(output_of, [start_python(code), start_python(code)])
    assert sorted("".join(outputs).replace("\n", "")) == list("abcdef")


def test_a_triton_that_cannot_start_fails_only_the_check(monkeypatch):
    triton = pytest.importorskip("triton")

    class NoDriver:
        @property
        def active(self):
            raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(triton.runtime, "driver", NoDriver())
    kernel = compiler.load_kernel.__wrapped__(generate_multiply, "float32", 1)
    ones = torch.ones(1, 1, dtype=torch.float32)

    def trial(form):
        if form == "fused":
            kernel(1, inputs=ones, outputs=ones, multipliers=ones[0])
        return [ones]

    with pytest.warns(UserWarning, match="cannot be compiled or run .*Failed to find C compiler"):
        assert selfcheck.checked("test", None, "fused", "plain", trial) == "plain"
