"""A real SLURM cluster on two hosts made of network namespaces, from the programs that `.ci/install-slurm` unpacks."""

import contextlib
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.hosts import Hosts
from tests.helpers import wait_until

_SETTINGS = """\
ClusterName=test
SlurmctldHost=node0
SlurmUser=root
PluginDir={plugins}
MailProg=/bin/true
# A job that is requeued waits until its credential has expired, which by default takes two minutes.
AuthInfo=socket={state}/munge-socket,cred_expire=10
StateSaveLocation={state}/controller
SlurmctldPidFile={state}/controller.pid
SlurmdSpoolDir={state}/%n
SlurmdPidFile={state}/%n.pid
# These leave the machine's control groups alone, and let a node offer more cores than the machine has.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SlurmdParameters=config_overrides
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=1,batch_sched_delay=0
MessageTimeout=60
# As at many sites, one task's failure kills the others at once.
KillOnBadExit=1
NodeName=node[0-1] CPUs=8
PartitionName=all Nodes=ALL Default=YES
"""


@contextlib.contextmanager
def running_slurm(unpacked):
    """Yield a cluster that is ready for jobs. Its daemons and its jobs all end with its hosts."""
    with tempfile.TemporaryDirectory(prefix="slurm") as state, Hosts(2, named=True) as hosts:  # short, for sockets
        slurm = Slurm(hosts, Path(unpacked), Path(state))
        slurm.start_daemons()
        yield slurm


class Slurm:
    """The controller and the user's commands run on the first host."""

    def __init__(self, hosts, unpacked, state):
        self.hosts = hosts
        self._daemons = unpacked / "usr" / "sbin"
        self._state = state
        self._daemon_pids = []
        (plugins,) = unpacked.glob("usr/lib/*/slurm-wlm")
        (state / "slurm.conf").write_text(_SETTINGS.format(plugins=plugins, state=state))
        # slurmd would look for control groups, and a host sees none.
        (state / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        folders = [unpacked / "usr" / "bin", Path(sys.executable).parent, os.environ["PATH"]]
        self.variables = {
            "SLURM_CONF": str(state / "slurm.conf"),
            "LD_LIBRARY_PATH": str(plugins),
            "PATH": os.pathsep.join(map(str, folders)),
        }

    def start_daemons(self):
        state = self._state
        self.run(self._daemons / "mungekey", f"--keyfile={state}/munge-key")
        # One munged serves both hosts, through the files that they share.
        files = [f"--{name}-file={state}/munge-{name}" for name in ("key", "pid", "seed")]
        self._start(0, "munged", "--foreground", "--force", f"--socket={state}/munge-socket", *files)
        wait_until((state / "munge-socket").exists)
        self._start(0, "slurmctld-wlm", "-D")
        for host in range(2):
            self._start(host, "slurmd-wlm", "-D", "-d", self._daemons / "slurmstepd-wlm")
        try:
            wait_until(lambda: self.run("sinfo", "--noheader", "--format=%D %T") == "2 idle")
        except AssertionError as error:
            raise AssertionError("".join(path.read_text() for path in state.glob("*.log"))) from error

    def _start(self, host, daemon, *words):
        with (self._state / f"{daemon}-{host}.log").open("w") as log:
            options = {"environment": self.variables, "stdout": log, "stderr": log}
            self._daemon_pids.append(self.hosts.start(host, self._daemons / daemon, *words, **options).pid)

    def processes_of_jobs(self, hosts=(0, 1)):
        """All that runs on some hosts, but for the daemons."""
        found = []
        for pid in {pid for host in hosts for pid in self.hosts.pids(host)} - set(self._daemon_pids):
            with contextlib.suppress(psutil.NoSuchProcess):
                process = psutil.Process(pid)
                if process.name() != "slurmscriptd":  # the controller's helper
                    found.append(process)
        return found

    def run(self, *words, environment=None, **options):
        """What a command prints. It must succeed."""
        process = self.hosts.start(0, *words, environment=self.variables | (environment or {}), **options)
        output, errors = process.communicate(timeout=120)
        assert process.returncode == 0, errors
        return output.strip()

    def submit(self, folder, *words, environment=None):
        """Call sbatch in a folder."""
        return Job(self, folder, self.run("sbatch", "--parsable", *words, environment=environment, cwd=folder))


class Job:
    def __init__(self, slurm, folder, number):
        self.number = number
        self._slurm = slurm
        self._output = folder / f"slurm-{number}.out"

    @property
    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def __getitem__(self, field):
        """One of the fields that scontrol shows, such as JobState."""
        return re.search(rf"\b{field}=(\S*)", self._slurm.run("scontrol", "show", "job", self.number))[1]

    def wait_in_queue(self):
        assert self._state_after("RUNNING", "COMPLETING") == "PENDING", self.output

    def final_state(self):
        return self._state_after("PENDING", "RUNNING", "COMPLETING")

    def _state_after(self, *passing):
        deadline = time.monotonic() + 400
        while (state := self["JobState"]) in passing:
            assert time.monotonic() < deadline, self.output
            time.sleep(0.5)
        return state
