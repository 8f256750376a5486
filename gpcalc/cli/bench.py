"""Find the best workers × threads for this machine, model and structure, and the largest system that fits."""

import argparse
import time
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from gpcalc.calculator import GPCalculator
from gpcalc.cli import options, velocities
from gpcalc.cli.structures import read_frame
from gpcalc.errors import InputError
from gpcalc.runtime.resources import usable_cores

_WARM_UP_STEPS = 2  # the first fits tables, and the second may balance the ranks
_LEAST_TIMED_STEPS = 2
_KELVIN = 300
_NS_PER_DAY = 0.0864  # at one step of 1 fs each second


class _Choice(NamedTuple):
    """A way to use the machine. None leaves a number to the calculator."""

    workers: int | None
    threads: int | None


class _Timing(NamedTuple):
    """What was measured for one choice."""

    model: str
    workers: int
    threads: int
    seconds_per_step: float
    most_atoms: int  # that would fit in memory


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc bench`."""
    options.add_structure(parser, one_frame=True)
    parser.add_argument("--seconds", type=options.positive, default=5.0, help="for each choice (default: %(default)s)")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Print a row for each choice as soon as it is timed, and then name the fastest."""
    atoms = read_frame(args)
    timings: list[_Timing] = []
    for choice in _choices(args):
        try:
            timing = _measure(args, atoms, choice)
        except InputError as error:
            if not timings:
                raise
            print(f"{choice.workers} workers do not fit: {error}")
            break
        if not timings:
            print(f"{timing.model}, {len(atoms):,} atoms")
            print("workers  threads  ms/step  ns/day at 1 fs  most atoms")
        timings.append(timing)
        print(_row(timing), flush=True)
    best = min(timings, key=lambda timing: timing.seconds_per_step)
    print(
        f"Fastest: --workers {best.workers} --threads {best.threads}. "
        f"About {best.most_atoms:,} atoms of this density fit in memory then."
    )


def _choices(args: argparse.Namespace) -> list[_Choice]:
    """Return every way to share all the cores equally. With GPUs or another launcher there is nothing to choose."""
    device = options.calculator(args).report().ranks[0].device
    if args.workers or args.threads or args.launcher not in (None, "local") or device != "cpu":
        return [_Choice(args.workers, args.threads)]
    cores = usable_cores()
    return [_Choice(workers, cores // workers) for workers in range(1, cores + 1) if cores % workers == 0]


def _measure(args: argparse.Namespace, atoms: Atoms, choice: _Choice) -> _Timing:
    """Start a pool for one choice, and time it."""
    with options.calculator(args, workers=choice.workers, threads=choice.threads) as calc:
        atoms.calc = calc
        options.warn_of_unread_state(args, atoms, calc)
        seconds_per_step = _seconds_per_step(atoms, calc, args.seconds)
        most_atoms = calc._engine.most_atoms()
        report = calc.report()
    return _Timing(
        model=report.model,
        workers=len(report.ranks),
        threads=report.threads,
        seconds_per_step=seconds_per_step,
        most_atoms=most_atoms,
    )


def _seconds_per_step(atoms: Atoms, calc: GPCalculator, seconds: float) -> float:
    """Run dynamics on a copy of the atoms for about that many seconds, and return the mean time of a step."""
    atoms = atoms.copy()
    atoms.calc = calc
    velocities.draw(atoms, _KELVIN, np.random.default_rng(0))
    dynamics = VelocityVerlet(atoms, timestep=units.fs)
    dynamics.run(_WARM_UP_STEPS)

    started = time.perf_counter()
    elapsed = 0.0
    steps = 0
    while elapsed < seconds or steps < _LEAST_TIMED_STEPS:
        dynamics.run(1)
        steps += 1
        elapsed = time.perf_counter() - started
    return elapsed / steps


def _row(timing: _Timing) -> str:
    milliseconds = 1e3 * timing.seconds_per_step
    ns_per_day = _NS_PER_DAY / timing.seconds_per_step
    return f"{timing.workers:7}  {timing.threads:7}  {milliseconds:7.1f}  {ns_per_day:14.3g}  {timing.most_atoms:10,}"
