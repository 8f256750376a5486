"""Several hosts on one machine, with no route out. It needs root and iproute2.

Each host is a network namespace. A virtual cable joins it to a bridge, which lies in a namespace of its own:

    host 0: "wire", 192.0.2.1 ─── "port0" ─┐
                                           ├─ the bridge "switch"
    host 1: "wire", 192.0.2.2 ─── "port1" ─┘

The addresses are from a range that is reserved for examples. The hosts share the machine's files and cores, and its
name too, unless they are `named`.
"""

import contextlib
import functools
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import psutil

from gpcalc.runtime.cache import cache_folder

CHECKOUT = Path(__file__).parents[1]

# It runs in namespaces of its own for mounts and for the host's name, so the machine keeps its name and its file.
_TAKE_NAME = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'

_RAY_PORT = 6379
_RAY_STORE_BYTES = 80_000_000  # about the least that Ray accepts
_RAY_START_SECONDS = 200


def _ip(command: str) -> None:
    """Run one of iproute2's commands."""
    subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True)


@functools.cache
def why_no_namespaces() -> str | None:
    """Try to make a host. Return the reason if that fails, and None if it works."""
    try:
        with Hosts(1) as hosts:
            subprocess.run(hosts.command(0, "true"), check=True, capture_output=True, text=True)
    except subprocess.CalledProcessError as error:
        return (error.stderr or str(error)).strip()
    except OSError as error:
        return str(error)
    return None


class Hosts:
    """A context in which `count` hosts exist, numbered from zero. At its end, all that runs on them is killed.

    Args:
        count: How many.
        named: Whether they are called node0, node1 and so on. Each then has its own /etc/hosts, in `hosts_files`.
    """

    def __init__(self, count: int, named: bool = False) -> None:
        label = f"gpcalc-{secrets.token_hex(4)}"  # so that several sets of hosts can exist at once
        self._switch = f"{label}-switch"
        self._namespaces = [f"{label}-{host}" for host in range(count)]
        self.addresses = [f"192.0.2.{host + 1}" for host in range(count)]
        self.names = [f"node{host}" for host in range(count)] if named else []
        self.hosts_files: list[Path] = []
        self._started: list[subprocess.Popen] = []
        self._variables = {
            "PYTHONPATH": str(CHECKOUT),
            "GPCALC_CACHE": str(cache_folder("")),  # a host can download no model, and its HOME may be another
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }

    def __enter__(self) -> Self:
        # If a command fails, the stack undoes those before it. Otherwise `__exit__` takes it over.
        with contextlib.ExitStack() as stack:
            if self.names:
                self._write_hosts_files(Path(stack.enter_context(tempfile.TemporaryDirectory())))
            for name in (self._switch, *self._namespaces):
                _ip(f"netns add {name}")
                stack.callback(_ip, f"netns del {name}")
            _ip(f"-n {self._switch} link add name switch up type bridge")
            for host in range(len(self._namespaces)):
                self._plug_in(host)
                stack.callback(self.kill, host)
            self._stack = stack.pop_all()
        return self

    def _write_hosts_files(self, folder: Path) -> None:
        lines = [f"{address} {name}\n" for address, name in zip(self.addresses, self.names, strict=True)]
        self.hosts_files = [folder / name for name in self.names]
        for path in self.hosts_files:
            path.write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def _plug_in(self, host: int) -> None:
        """Lay a host's cable to the bridge, and give the host its address and its loopback."""
        name = self._namespaces[host]
        _ip(f"link add wire netns {name} type veth peer name port{host} netns {self._switch}")
        _ip(f"-n {self._switch} link set port{host} master switch up")
        _ip(f"-n {name} address add {self.addresses[host]}/24 dev wire")
        _ip(f"-n {name} link set wire up")
        _ip(f"-n {name} link set lo up")

    def __exit__(self, *_: object) -> None:
        self._stack.close()
        for process in self._started:
            process.communicate()  # collects the killed process, and closes its pipes

    def command(self, host: int, *words: object) -> list[str]:
        """Return the command that runs `words` on a host."""
        if self.names:
            naming = "unshare", "--uts", "--mount", "sh", "-c", _TAKE_NAME, "sh"
            words = (*naming, self.names[host], self.hosts_files[host], *words)
        return ["ip", "netns", "exec", self._namespaces[host], *map(str, words)]

    def start(
        self, host: int, *words: object, environment: dict[str, str] | None = None, **options: Any
    ) -> subprocess.Popen:
        """Start a command on a host. `environment` adds variables, and `options` replace these defaults of `Popen`."""
        defaults = {
            "cwd": CHECKOUT,
            "env": os.environ | self._variables | (environment or {}),
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            "text": True,
        }
        process = subprocess.Popen(self.command(host, *words), **(defaults | options))
        self._started.append(process)
        return process

    def pids(self, host: int) -> list[int]:
        """List the processes on a host. Only what was started here, and its children, can be among them."""
        output = subprocess.check_output(["ip", "netns", "pids", self._namespaces[host]])
        return [int(pid) for pid in output.split()]

    def listening(self, host: int) -> list[str]:
        """List the address of each TCP socket that listens on a host."""
        table = subprocess.check_output(self.command(host, "ss", "-ltn", "--no-header"), text=True)
        return [line.split()[3].rpartition(":")[0] for line in table.splitlines()]

    def kill(self, host: int) -> None:
        """Kill every process on a host, as if it had crashed, and any that those start meanwhile."""
        while pids := self.pids(host):
            for pid in pids:
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(pid).kill()

    def cut(self, host: int) -> None:
        """Pull a host's cable out of the bridge. Its packets vanish, and nobody is told."""
        _ip(f"-n {self._switch} link set port{host} nomaster")

    def start_ray(self, cpus: Sequence[int], scratch: str | Path, environment: dict[str, str] | None = None) -> str:
        """Start Ray's head on the first host and a node on each of the others, and return the cluster's address.

        Args:
            cpus: The number of cores that each host offers.
            scratch: A folder for Ray's files.
            environment: Further variables for the nodes.
        """
        head = f"{self.addresses[0]}:{_RAY_PORT}"
        log_path = Path(scratch, "start.log")
        # They start one after the other, since nodes that share a file system race for their sockets' names.
        for host, count in enumerate(cpus):
            command = [sys.executable, "-m", "ray.scripts.scripts", "start"]
            if host == 0:
                command += ["--head", "--include-dashboard=false", "--disable-usage-stats", f"--temp-dir={scratch}"]
            else:
                command += [f"--address={head}"]
            command += [
                f"--object-store-memory={_RAY_STORE_BYTES}",
                f"--node-ip-address={self.addresses[host]}",
                f"--num-cpus={count}",
            ]
            with log_path.open("w") as log:
                process = self.start(host, *command, environment=environment, stdout=log, stderr=log)
                status = process.wait(_RAY_START_SECONDS)
            if status != 0:
                raise RuntimeError(log_path.read_text())
        return head
