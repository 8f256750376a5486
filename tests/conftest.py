"""Fixtures that every folder of tests may use, and the rules on which tests may skip."""

import os
import random
import signal

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from benchmarks.hosts import why_no_namespaces
from gpcalc import GPCalculator, InputError
from gpcalc.coupling.library import start_lammps
from gpcalc.pool.gpus import visible_gpus
from tests.forked_ranks import ForkServer
from tests.helpers import CHECKOUT
from tests.oracles import unpack

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A job in the background starts with Ctrl-C ignored, and so would every process that a test starts.
signal.signal(signal.SIGINT, signal.default_int_handler)

_MOST_SHARED_RANKS = 24  # each holds about 200 MB of its own
# A test that names one of these values gets the same pool as a test that leaves it out.
_USUAL_ARGUMENTS = {"threads": 1, "dtype": "float32", "kernels": "fused", "partition": "spatial"}
# These tests are about what ranks compute, so theirs are forked. All others start fresh interpreters, as users do.
_WITH_FORKED_RANKS = (
    "backends",
    "calculator",
    "coupling",
    "distillation",
    "dynamics",
    "models",
    "released",
    "screening",
    "students",
    "training",
    "test_plot.py",
    "test_testing.py",
)


@pytest.fixture(scope="session")
def fork_server():
    server = ForkServer()
    yield server
    server.kill_ranks()


@pytest.fixture(autouse=True)
def forked_ranks(request, monkeypatch, fork_server):
    folder = request.path.relative_to(CHECKOUT / "tests").parts[0]
    if folder in _WITH_FORKED_RANKS and not request.node.get_closest_marker("gpu"):  # CUDA does not survive a fork
        fork_server.begin_test()
        monkeypatch.setattr("gpcalc.pool.launchers.process.subprocess", fork_server)


@pytest.fixture(autouse=True)
def same_luck(monkeypatch):
    """In a test's own process, a run without a seed draws the same one each time, and ASE draws the same noise."""
    monkeypatch.setattr("secrets.randbits", random.Random(0).getrandbits)
    np.random.seed(0)


@pytest.fixture(scope="session")
def pooled():
    """`pooled(model, **arguments)` gives a calculator on a pool that tests share, since each takes seconds to start.

    A model class stands for an instance of it. When there are too many ranks, the pool that has gone unused for the
    longest is closed.
    """
    pools = {}  # in the order of their last use

    def get(model="sevennet-0", *, workers, **given):
        arguments = _USUAL_ARGUMENTS | given
        key = (model, workers, *sorted(arguments.items()))
        calc = pools.pop(key, None)
        if calc is None:
            instance = model() if isinstance(model, type) else model
            calc = GPCalculator(instance, workers=workers, **arguments)
        pools[key] = calc
        while sum(pool.parameters["workers"] for pool in pools.values()) > _MOST_SHARED_RANKS:
            pools.pop(next(iter(pools))).close()
        return calc.share()

    yield get
    for calc in pools.values():
        calc.close()


@pytest.fixture(scope="session")
def mace_models(tmp_path_factory):
    """A folder of seeded models that the current mace-torch has saved and labelled."""
    return unpack("mace", tmp_path_factory.mktemp("mace"))


@pytest.fixture(scope="session")
def uma_models(tmp_path_factory):
    """A folder of seeded checkpoints that fairchem has saved and labelled."""
    return unpack("uma", tmp_path_factory.mktemp("uma"))


@pytest.fixture(scope="session")
def needs_lammps():
    """Skips unless LAMMPS is installed, with the MPI library that it needs."""
    try:
        start_lammps(["-log", "none", "-screen", "none"]).close()
    except InputError as error:
        pytest.skip(str(error))


def pytest_runtest_setup(item):
    if marker := item.get_closest_marker("gpu"):
        count, absence = visible_gpus()
        needed = marker.kwargs.get("count", 1)
        if count < needed:
            pytest.skip(f"it needs {needed} of this host's GPUs: {absence or f'there is {count}'}")
    if item.get_closest_marker("hosts") and (reason := why_no_namespaces()):
        pytest.skip(f"network namespaces cannot be made: {reason}")


def _refuse_a_skip_in_ci(report):
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"no test may skip in CI: {report.longrepr}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """In CI a skipped test fails, unless it needs a GPU or network namespaces that cannot be made."""
    report = yield
    excused = item.get_closest_marker("gpu") or (item.get_closest_marker("hosts") and why_no_namespaces())
    if not excused:
        _refuse_a_skip_in_ci(report)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """So does a whole file that skips, as one does when a package is missing."""
    report = yield
    _refuse_a_skip_in_ci(report)
    return report
