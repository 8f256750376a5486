"""What `Dynamics` costs beside the model: on a small structure, and in the driver."""

import argparse
import time
from functools import partial
from statistics import median

import ase.io
from ase import Atoms, units
from ase.md.md import MolecularDynamics
from ase.md.verlet import VelocityVerlet

from benchmarks.dynamics import alternate, ratio
from benchmarks.structures import heat, water
from gpcalc import Dynamics, GPCalculator


def prepared(atoms: Atoms, calc: GPCalculator) -> Atoms:
    """Return a copy of the atoms at 300 K, with the calculator."""
    atoms = heat(atoms.copy(), kelvin=300)
    atoms.calc = calc
    return atoms


def seconds_per_atom(dynamics: MolecularDynamics, steps: int) -> float:
    """Make some more steps, and return the wall time per atom and step. Rebuilds are included."""
    started = time.perf_counter()
    dynamics.run(steps)
    return (time.perf_counter() - started) / steps / len(dynamics.atoms)


def small(args: argparse.Namespace) -> None:
    """Compare the time per atom of a structure with that of its repeat, each on one rank with one thread."""
    structure = ase.io.read(args.structure)
    copies = args.repeat**3
    targets = {} if args.ensemble == "nve" else {"temperature_K": 300}
    with (
        GPCalculator(args.model, workers=1, threads=1) as small_calc,
        GPCalculator(args.model, workers=1, threads=1) as large_calc,
    ):
        make = partial(Dynamics, timestep=args.timestep * units.fs, ensemble=args.ensemble, seed=0, **targets)
        small_run = make(prepared(structure, small_calc))
        large_run = make(prepared(structure.repeat(args.repeat), large_calc))
        small_run.run(args.steps)
        large_run.run(args.steps)
        # Both make as many steps of an atom in a round, and so take about as long.
        small_times, large_times = alternate(
            args.rounds,
            partial(seconds_per_atom, small_run, args.steps * copies),
            partial(seconds_per_atom, large_run, args.steps),
        )
        reports = small_calc.report(), large_calc.report()
    print(
        f"time per atom, {len(structure):,} against {copies * len(structure):,} atoms: "
        f"{1e6 * median(small_times):.2f} µs against {1e6 * median(large_times):.2f} µs, "
        f"{ratio(small_times, large_times)}"
    )
    for report in reports:
        print(report)


def driver_seconds(dynamics: MolecularDynamics, steps: int) -> float:
    """Make some more steps, and return this process's CPU time per step."""
    started = time.process_time()
    dynamics.run(steps)
    return (time.process_time() - started) / steps


def driver(args: argparse.Namespace) -> None:
    """Compare the driver's CPU time per step in `Dynamics` with that under ASE's Velocity Verlet."""
    structure = water(args.molecules)
    with GPCalculator(args.model, workers=args.workers) as calc:
        theirs = VelocityVerlet(prepared(structure, calc), args.timestep * units.fs)
        theirs.run(2)
        their_seconds = driver_seconds(theirs, args.ase_steps)

        ours = Dynamics(prepared(structure, calc), args.timestep * units.fs, ensemble="nve")
        started = time.process_time()
        ours.run(0)
        start_seconds = time.process_time() - started
        before = calc.report()
        our_seconds = driver_seconds(ours, args.steps)
        after = calc.report()

    repartitions = after.steps - before.steps - args.steps  # each costs one more evaluation
    with_start = our_seconds + start_seconds / args.steps
    print(
        f"the driver's CPU time per step, {len(structure):,} atoms of water on {args.workers} ranks, "
        f"whose steps take {after.step_seconds:.2f} s:\n"
        f"  VelocityVerlet  {1e3 * their_seconds:.3f} ms, over {args.ase_steps} steps\n"
        f"  Dynamics        {1e3 * our_seconds:.3f} ms, over {args.steps} steps with {repartitions} repartitions and "
        f"{after.rebuilds - before.rebuilds} rebuilds: {our_seconds / their_seconds:.3f} of ASE's\n"
        f"  with the {1e3 * start_seconds:.1f} ms of the first partition: {with_start / their_seconds:.3f} of ASE's"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    measures = parser.add_subparsers(required=True)

    options = measures.add_parser("small", help=small.__doc__)
    options.set_defaults(measure=small)
    options.add_argument("model")
    options.add_argument("structure")
    options.add_argument("--repeat", type=int, default=3, help="along each cell vector")
    options.add_argument("--ensemble", choices=("nve", "nvt", "npt"), default="nvt")
    options.add_argument("--timestep", type=float, default=1.0, help="in fs")
    options.add_argument("--steps", type=int, default=60, help="of the repeat, in each round")
    options.add_argument("--rounds", type=int, default=7)

    options = measures.add_parser("driver", help=driver.__doc__)
    options.set_defaults(measure=driver)
    options.add_argument("--model", default="sevennet-0")
    options.add_argument("--molecules", type=int, default=20, help="along each side; 20 gives 24,000 atoms")
    options.add_argument("--workers", type=int, default=2)
    options.add_argument("--timestep", type=float, default=1.0, help="in fs")
    options.add_argument("--steps", type=int, default=300)
    options.add_argument("--ase-steps", type=int, default=30)

    args = parser.parse_args()
    args.measure(args)


if __name__ == "__main__":
    main()
