"""Check that hot dynamics, with ranks killed at random moments, are bit-identical to an undisturbed run.

Neither run may leak memory or file descriptors. The exit status says whether all of this holds.
"""

import argparse
import contextlib
import hashlib
import sys
import threading
import warnings
from typing import NamedTuple

import numpy as np
import psutil
from ase import units
from ase.md.langevin import Langevin

from benchmarks.structures import heat, silicon
from gpcalc import GPCalculator, GPCalcWarning

_KELVIN = 3000
_RANKS = 2
_STEPS_BETWEEN_KILLS = 3  # at least, so that each kill is seen as a restart of its own
_LATEST_KILL = 0.04  # seconds into a step
_MEMORY_LEEWAY = 1.05  # between the first and the last quarter of a run


class Usage(NamedTuple):
    """Of the driver and its ranks together."""

    memory: float  # resident bytes
    descriptors: float


class Outcome(NamedTuple):
    digest: bytes  # of every step's positions and forces
    healthy: bool  # every kill was seen, and nothing leaked


def kill(pid: int) -> None:
    """Kill a rank, unless it has ended and its number has gone to another process."""
    with contextlib.suppress(psutil.NoSuchProcess):
        rank = psutil.Process(pid)
        if rank.ppid() == psutil.Process().pid:
            rank.kill()


def current_usage() -> Usage:
    driver = psutil.Process()
    processes = [driver, *driver.children()]
    return Usage(
        memory=sum(process.memory_info().rss for process in processes),
        descriptors=sum(process.num_fds() for process in processes),
    )


def median_usage(samples: list[Usage]) -> Usage:
    memory, descriptors = np.median(samples, axis=0)
    return Usage(memory=memory, descriptors=descriptors)


def run(steps: int, kills: int) -> Outcome:
    """Take `steps` steps, and kill a rank during `kills` of them."""
    rng = np.random.default_rng(0)  # for the kills; the dynamics have their own
    chances = steps // _STEPS_BETWEEN_KILLS - 1
    fatal_steps = set(_STEPS_BETWEEN_KILLS * rng.choice(chances, kills, replace=False))
    digest = hashlib.sha256()
    samples = []

    atoms = heat(silicon(3), _KELVIN)
    with GPCalculator(workers=_RANKS) as calc:
        atoms.calc = calc
        dynamics = Langevin(
            atoms,
            timestep=2 * units.fs,
            temperature_K=_KELVIN,
            friction=0.05,
            fixcm=False,
            rng=np.random.default_rng(1),
        )
        for step in range(steps):
            if step in fatal_steps:
                victim = calc.report().ranks[rng.integers(_RANKS)].pid
                threading.Timer(rng.uniform(0, _LATEST_KILL), kill, args=[victim]).start()
            dynamics.step()
            digest.update(atoms.positions.tobytes() + atoms.get_forces().tobytes())
            with contextlib.suppress(psutil.Error):  # a rank may have just been killed
                samples.append(current_usage())
        restarts = calc.report().restarts

    quarter = len(samples) // 4
    early = median_usage(samples[:quarter])
    late = median_usage(samples[-quarter:])
    print(
        f"{steps} steps, {kills} kills, {restarts} restarts: "
        f"memory {early.memory / 1e6:.0f} → {late.memory / 1e6:.0f} MB, "
        f"descriptors {early.descriptors:.0f} → {late.descriptors:.0f}, digest {digest.hexdigest()[:16]}"
    )
    nothing_leaked = late.memory < _MEMORY_LEEWAY * early.memory and late.descriptors <= early.descriptors
    return Outcome(digest=digest.digest(), healthy=restarts == kills and nothing_leaked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--kills", type=int, default=20)
    args = parser.parse_args()
    warnings.simplefilter("ignore", GPCalcWarning)  # each restart warns

    calm = run(args.steps, kills=0)
    disturbed = run(args.steps, kills=args.kills)
    identical = calm.digest == disturbed.digest
    print("bit-identical" if identical else "DIFFERENT")
    sys.exit(0 if identical and calm.healthy and disturbed.healthy else 1)


if __name__ == "__main__":
    main()
