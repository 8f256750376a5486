"""Torch's first elementwise function in a process is as exact as its second.

MKL detects the CPU in its first sin, exp or the like, with no lock. On an Intel CPU, a second thread that arrives
meanwhile computes with half the digits. So gpcalc makes that first call when it is imported, on one thread.
"""

import os

import pytest

from tests.helpers import output_of, start_python

# It prints the number of values in each CPU tensor that such a function is called on while the module is imported.
WATCH_AN_IMPORT = """
import torch
from torch.overrides import TorchFunctionMode


class Watch(TorchFunctionMode):
    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ in ("exp", "log", "sin", "cos", "tanh") and arguments[0].is_cpu:
            print(arguments[0].numel())
        return function(*arguments, **(keywords or dict()))


with Watch():
    import {module}
"""
MOST_VALUES_ON_ONE_THREAD = 2048  # torch shares a longer tensor among its threads

# Only an Intel CPU shows the fault, and in a few processes of a hundred, so many are forked.
RACE = """
import os
import numpy as np
import torch

import gpcalc.nn

angles = torch.from_numpy(np.linspace(0.1, 9, 20_000))
inexact = 0
for _ in range(600):
    child = os.fork()
    if child == 0:
        torch.set_num_threads(2)
        os._exit(not torch.equal(angles.sin(), angles.sin()))
    inexact += os.waitpid(child, 0)[1] != 0
print(inexact)
"""


@pytest.mark.parametrize(
    "module",
    [
        "gpcalc.nn",
        pytest.param("gpcalc.parallel", marks=pytest.mark.slow),
        pytest.param("gpcalc.rank.evaluator", marks=pytest.mark.slow),
    ],
)
def test_every_way_into_torch_makes_the_first_call_on_one_thread(module):
    """Unlike the race below, this fails on any CPU if the call is missing."""
    sizes = output_of(start_python(WATCH_AN_IMPORT.format(module=module))).split()
    assert sizes, f"importing {module} leaves MKL's first call to the threads"
    assert 0 < int(sizes[0]) <= MOST_VALUES_ON_ONE_THREAD


@pytest.mark.slow
def test_threads_that_make_the_first_call_together():
    environment = os.environ | {"OMP_NUM_THREADS": "1"}  # a process with threads cannot be forked safely
    assert output_of(start_python(RACE, env=environment)) == "0\n"
