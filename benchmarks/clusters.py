"""Time a step over Ray and under torchrun against the local pool's, on two hosts made of network namespaces.

It needs root. The script makes the hosts, and then starts itself on them with --inside, which does the timing.
"""

import argparse
import sys
import tempfile
from functools import partial
from statistics import median

import gpcalc
from benchmarks.dynamics import Run, alternate, ratio
from benchmarks.hosts import Hosts
from benchmarks.structures import water


def compare(launcher: str, rounds: int) -> None:
    """Time both pools from the first host. Ray's own processes run during the local pool's turns too."""
    atoms = water(15)
    with (
        gpcalc.GPCalculator(launcher=launcher, workers=2, threads=1) as remote_calc,
        gpcalc.GPCalculator(workers=2, threads=1) as local_calc,
    ):
        remote_run = Run(atoms, remote_calc)
        local_run = Run(atoms, local_calc)
        remote, local = alternate(rounds, partial(remote_run.time, steps=2), partial(local_run.time, steps=2))
    print(
        f"{launcher}, {len(atoms):,} atoms: {median(remote):.2f} s against {median(local):.2f} s, "
        f"{ratio(remote, local)}"
    )


def this_script(launcher: str, rounds: int) -> list[str]:
    """Return the arguments with which Python or torchrun runs `compare`."""
    return ["-m", "benchmarks.clusters", f"--rounds={rounds}", f"--inside={launcher}"]


def under_torchrun(rounds: int) -> None:
    """Run `compare` as a job with one task on each host. With no pipes, its output is this script's."""
    with Hosts(2) as hosts:
        tasks = []
        for host in range(2):
            command = [sys.executable, "-m", "torch.distributed.run"]
            command += ["--nnodes=2", f"--master-addr={hosts.addresses[0]}", f"--node-rank={host}"]
            command += this_script("attach", rounds)
            tasks.append(hosts.start(host, *command, stdout=None, stderr=None))
        for task in tasks:
            task.wait()


def over_ray(rounds: int) -> None:
    """Run `compare` on a Ray cluster with one core on each host."""
    with tempfile.TemporaryDirectory() as scratch, Hosts(2) as hosts:
        address = hosts.start_ray(cpus=[1, 1], scratch=scratch)
        command = [sys.executable, *this_script("ray", rounds)]
        driver = hosts.start(0, *command, environment={"RAY_ADDRESS": address}, stdout=None, stderr=None)
        driver.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--inside", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.inside:
        compare(args.inside, args.rounds)
    else:
        under_torchrun(args.rounds)
        over_ray(args.rounds)


if __name__ == "__main__":
    main()
