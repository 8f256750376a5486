"""The Triton kernels with no GPU: interpreted, and compiled ahead of time."""

import os
import subprocess
import sys

import pytest
import torch

from gpcalc.catalogue.source import resolve_model
from gpcalc.models.load import load_model
from tests.backends.cpu.test_fused import product_block
from tests.helpers import CHECKOUT

pytestmark = pytest.mark.slow
pytest.importorskip("triton")


def test_layers_in_the_interpreter():
    """Triton decides whether to interpret when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "tests/backends/gpu/in_interpreter.py"]
    run = subprocess.run(
        command, cwd=CHECKOUT, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_kind_compiles_with_no_spills(dtype, record_property):
    """SevenNet-0's own kernels in float32, and in both dtypes a MACE-like block's, attention's and dispersion's."""
    from benchmarks.registers import ARCHITECTURES, kernels_of, other_kernels, usage

    kernels = [*kernels_of(product_block(128), dtype), *other_kernels(dtype)]
    if dtype == "float32":
        kernels += kernels_of(load_model(resolve_model("sevennet-0"), torch.float32), dtype)
    for name, kernel in kernels:
        for architecture in ARCHITECTURES:
            found = usage(kernel, architecture)
            record_property(f"{name} sm_{architecture}", tuple(found))
            print(dtype, name, f"sm_{architecture}", found)
            assert 0 < found.registers <= 168 and found.spilled_bytes == found.shared_bytes == 0, name
