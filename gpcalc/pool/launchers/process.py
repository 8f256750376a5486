"""A rank as a child of this process: a fresh interpreter that never sees the user's script."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import psutil

from gpcalc.pool.launchers.base import Vitals
from gpcalc.pool.launchers.forks import ForkSafe
from gpcalc.runtime.resources import available_memory

_EXIT_PATIENCE = 10  # seconds; only a process stuck in the kernel outlasts SIGKILL
_FOLDER_OF_PACKAGE = Path(__file__).parents[3]  # the one from which `import gpcalc` works


def python_command(module: str, *arguments: object) -> list[str]:
    """Return a command that calls `module.main` with the arguments as strings.

    This process's `sys.path` follows them on the command line, so the new interpreter imports what this one would.
    """
    search_path = [os.path.abspath(entry) for entry in sys.path]
    search_path.append(str(_FOLDER_OF_PACKAGE))
    split = 1 + len(arguments)  # where the search path begins in sys.argv
    code = f"import sys; sys.path[:] = sys.argv[{split}:]; from {module} import main; main(*sys.argv[1:{split}])"
    command = [sys.executable, "-c", code]
    command += [str(argument) for argument in arguments]
    return command + search_path


class RankProcess(ForkSafe):
    """A rank's process, as its parent holds it. The parent is the driver, or a keeper on another host.

    The two share a socket pair, the lifeline. The rank dies as soon as the parent's end closes, for whatever reason.
    """

    def __init__(
        self,
        control: socket.socket,
        log: socket.socket,
        environment: dict[str, str],
        cores: Sequence[int],
        shared_descriptors: Sequence[int] = (),
    ) -> None:
        """Start the process.

        Args:
            control: The rank's end of its channel to the driver. The caller closes it afterwards.
            log: Where the rank prints. The caller closes this too.
            environment: The rank's environment variables.
            cores: The cores to pin it to, or none.
            shared_descriptors: Further file descriptors that it inherits.
        """
        lifeline, ranks_lifeline = socket.socketpair()
        with ranks_lifeline, contextlib.ExitStack() as on_failure:
            on_failure.enter_context(lifeline)
            self._process = subprocess.Popen(
                python_command("gpcalc.rank.main", control.fileno(), ranks_lifeline.fileno()),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=log.fileno(),
                stderr=log.fileno(),
                pass_fds=[control.fileno(), ranks_lifeline.fileno(), *shared_descriptors],
                start_new_session=True,  # the terminal's Ctrl-C is for the driver to handle
            )
            on_failure.pop_all()
        super().__init__(lifeline)
        self.pid = self._process.pid
        if cores:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self.pid, cores)  # before it starts any thread, so that they inherit it

    def vitals(self) -> Vitals:
        """Measure the process. One that is gone has used no time and holds no memory."""
        try:
            process = psutil.Process(self.pid)
            times = process.cpu_times()
            resident_memory = process.memory_info().rss
        except psutil.Error:
            return Vitals(available_memory=available_memory())
        return Vitals(float(times.user + times.system), int(resident_memory), available_memory())

    def how_it_ended(self, patience: float = 0) -> str | None:
        """Return words such as "exited with code 1", or None if the process still runs after `patience` seconds."""
        try:
            code = self._process.wait(patience)
        except subprocess.TimeoutExpired:
            return None
        if code >= 0:
            return f"exited with code {code}"
        try:
            return f"was killed by {signal.Signals(-code).name}"
        except ValueError:  # a real-time signal has no name
            return f"was killed by signal {-code}"

    def kill(self) -> None:
        """Kill the process, and any that it has started."""
        if self._process.returncode is None:  # once it has been waited for, its pid may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.close_sockets()

    def reap(self) -> None:
        """Wait for the killed process to be gone."""
        self.how_it_ended(_EXIT_PATIENCE)

    def disown(self) -> None:
        self._process.returncode = 0  # not this process's child: never signal it or wait for it
        super().disown()
