"""Find the best workers × threads for this machine, model and structure, and the largest system that fits."""

import argparse
import time

import numpy as np
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet

from gpcalc.calculator import GPCalculator
from gpcalc.cli import options
from gpcalc.cli.ensembles import draw_velocities
from gpcalc.cli.structures import read_frame
from gpcalc.errors import InputError
from gpcalc.pool.resources import usable_cores

_WARM_UP = 2  # steps: the first fits tables, and the second may balance the ranks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_structure(parser, one_frame=True)
    parser.add_argument("--seconds", type=options.positive, default=5.0, help="for each choice (default: %(default)s)")
    options.add_calculator(parser)


def _choices(args: argparse.Namespace) -> list[tuple[int | None, int | None]]:
    """GPUs, or another launcher, leave nothing to choose."""
    ranks, cores = options.calculator(args).report().ranks, usable_cores()
    if args.workers or args.threads or args.launcher not in (None, "local") or ranks[0].device != "cpu":
        return [(args.workers, args.threads)]
    return [(workers, cores // workers) for workers in range(1, cores + 1) if cores % workers == 0]


def _seconds_per_step(atoms: Atoms, calc: GPCalculator, seconds: float) -> float:
    atoms = atoms.copy()
    atoms.calc = calc
    draw_velocities(atoms, 300, np.random.default_rng(0))
    dynamics = VelocityVerlet(atoms, units.fs)
    dynamics.run(_WARM_UP)
    started = time.perf_counter()
    while (elapsed := time.perf_counter() - started) < seconds or dynamics.nsteps < _WARM_UP + 2:
        dynamics.run(1)
    return elapsed / (dynamics.nsteps - _WARM_UP)


def execute(args: argparse.Namespace) -> None:
    atoms, found = read_frame(args), list[tuple[float, int, int, int]]()
    for workers, threads in _choices(args):
        try:
            with options.calculator(args, workers=workers, threads=threads) as calc:
                atoms.calc = calc
                options.warn_of_unread_state(args, atoms)
                seconds, most, report = (
                    _seconds_per_step(atoms, calc, args.seconds),
                    calc._engine.most_atoms(),
                    calc.report(),
                )
        except InputError as error:
            if not found:
                raise
            print(f"{workers} workers do not fit: {error}")
            break
        if not found:
            print(f"{report.model}, {len(atoms):,} atoms\nworkers  threads  ms/step  ns/day at 1 fs  most atoms")
        found.append((seconds, len(report.ranks), report.threads, most))
        print(
            f"{len(report.ranks):7}  {report.threads:7}  {1e3 * seconds:7.1f}  {0.0864 / seconds:14.3g}  {most:10,}",
            flush=True,
        )
    _, workers, threads, most = min(found)
    print(f"Fastest: --workers {workers} --threads {threads}. About {most:,} atoms of this density fit in memory then.")
