"""Start ranks in a fraction of a second, by forking them from a server that has already imported torch.

A fresh rank spends two seconds on imports, and the tests start hundreds. A forked rank is still a process of its own,
which runs the same command with the same descriptors and environment. Tests of how ranks start and end must not use
this: conftest.py lists the folders that do.
"""

import fcntl
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.reduction
import os
import subprocess
import sys
from unittest import mock

from gpcalc.pool.launchers.environment import rank_environment

_CONTEXT = multiprocessing.get_context("forkserver")
# What every rank imports, and what torch and multiprocessing import for it later.
_PRELOADED = [__name__, "gpcalc.rank.jobs", "torch.fx.experimental.symbolic_shapes", "pytest"]
# No import reads these variables for good, so a rank's may differ from the server's.
_READ_LATER = ("GPCALC_", "PYTEST_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


def _read_by_imports(environment):
    return {name: value for name, value in environment.items() if not name.startswith(_READ_LATER)}


class ForkServer:
    """It stands in for the module `subprocess` where gpcalc starts ranks. The server starts with the first one."""

    DEVNULL = subprocess.DEVNULL
    TimeoutExpired = subprocess.TimeoutExpired

    def __init__(self):
        self._environment = {}
        _CONTEXT.set_forkserver_preload(_PRELOADED)

    def begin_test(self):
        """Note the environment here and not once, since some libraries add variables to it when they are imported."""
        self._environment = rank_environment(threads=1)

    def Popen(self, command, **options):
        """Fork a rank, or start a fresh one if the test has set a variable that its imports might read."""
        if _read_by_imports(options["env"]) != _read_by_imports(self._environment):
            return subprocess.Popen(command, **options)
        with mock.patch.dict(os.environ, self._environment | {"PYTHONPATH": os.pathsep.join(sys.path)}, clear=True):
            multiprocessing.forkserver.ensure_running()
        return _ForkedRank(command, options)

    def kill_ranks(self):
        """A failed test's traceback can keep a pool alive, and at exit multiprocessing would wait for it for ever."""
        for process in _CONTEXT.active_children():
            process.kill()


class _Descriptor:
    """A file descriptor that reaches the forked process under some number, which unpickling gives."""

    def __init__(self, number):
        self._number = number

    def __reduce__(self):
        return _received, (multiprocessing.reduction.DupFd(self._number),)


def _received(duplicate):
    return duplicate.detach()


class _ForkedRank:
    """The part of a `subprocess.Popen` that `RankProcess` uses."""

    def __init__(self, command, options):
        descriptors = {number: _Descriptor(number) for number in options["pass_fds"]}
        descriptors[1] = _Descriptor(options["stdout"])
        descriptors[2] = _Descriptor(options["stderr"])
        self._process = _CONTEXT.Process(target=_become_rank, args=(command, options["env"], descriptors), daemon=True)
        self._process.start()
        self.pid = self._process.pid
        self.returncode = None

    def wait(self, timeout):
        self._process.join(timeout)
        self.returncode = self._process.exitcode
        if self.returncode is None:
            raise subprocess.TimeoutExpired("a rank", timeout)
        return self.returncode


def _become_rank(command, environment, descriptors):
    """Do in the forked process what `Popen` and `python -c` would. `descriptors` maps wanted to received numbers."""
    os.setsid()
    os.environ.clear()
    os.environ.update(environment)

    # A received number may be one that another descriptor wants, so all of them step aside first.
    aside = {}
    for wanted, received in descriptors.items():
        aside[wanted] = fcntl.fcntl(received, fcntl.F_DUPFD, max(descriptors) + 1)
        os.close(received)
    for wanted, number in aside.items():
        os.dup2(number, wanted)
        os.close(number)

    _python, option, code, *arguments = command
    sys.argv = [option, *arguments]
    exec(code, {"__name__": "__main__"})
