"""Molecular dynamics that can be resumed after a kill at any moment."""

import argparse
import os
import shlex
import sys

import numpy as np
from ase import Atoms
from ase.md.md import MolecularDynamics

from gpcalc.cli import ensembles, options, starting, supercell
from gpcalc.cli.labels import labelled
from gpcalc.cli.writing import write_structure
from gpcalc.errors import InputError, warn
from gpcalc.progress import show_progress
from gpcalc.runs import physics
from gpcalc.runs.checkpoint import Checkpoint
from gpcalc.runs.directory import RunDirectory
from gpcalc.runs.loop import run_until

_FINAL = "final.extxyz"
_AT_REST = 1e-12  # eV; atoms with less kinetic energy came without velocities


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc md`.

    Those that define a run default to None here, so that a resume can tell which were given. See `starting`.
    """
    options.add_structure(parser, one_frame=True, of_a_run=True)
    options.add_output(parser, "the run's directory")
    add = parser.add_argument
    ramp = "several are joined by straight ramps of equal length"
    add("--resume", action="store_true", help="go on from the directory's checkpoint, or start if it has none")
    add("--steps", type=options.count, help="in all; more on a resume extend the run")
    copies = "make a supercell of the input: one number, or one for each cell vector"
    add("--repeat", type=options.count_from_one, nargs="+", metavar="N", help=copies)
    add("--ensemble", choices=("nve", "nvt", "npt"), help="(default: nvt)")
    add("--temperature", type=options.not_negative, nargs="+", metavar="K", help=f"the target; {ramp}")
    add("--pressure", type=options.finite, nargs="+", metavar="GPA", help=f"for npt (default: 0); {ramp}")
    add("--timestep", type=options.positive, metavar="FS", help="(default: 1)")
    add("--thermostat", choices=("langevin", "bussi", "nose-hoover"), help="for nvt (default: langevin)")
    add("--anisotropic", action="store_const", const=True, help="let npt change the cell's shape")
    add("--damping", type=options.positive, metavar="FS", help="the thermostat's time constant (default: 100)")
    add("--seed", type=options.count, help="(default: drawn at random, and printed)")
    add("--frame-interval", type=options.count, metavar="STEPS", help="0 for no trajectory (default: 100)")
    add("--log-interval", type=options.count, metavar="STEPS", help="0 for no log (default: 10)")
    add("--checkpoint-seconds", type=options.not_negative, default=300.0, metavar="S", help="(default: 300)")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Start or resume the run in the output directory, and write its last structure once all steps are made."""
    if args.model is not None and os.path.isfile(args.model):
        args.model = os.path.abspath(args.model)  # a resume may come from another directory
    if args.repeat is not None:
        args.repeat = supercell.along_each_vector(args.repeat)
    stored = Checkpoint.load(args.output) if args.resume else None
    if stored is None:
        atoms, notes = starting.from_file(args)
    else:
        atoms, notes = starting.from_checkpoint(args, stored)
    vars(args).update(notes["options"])  # from here on, the defaults and the stored options are filled in
    ensembles.check_ensemble(args, atoms)

    calc = options.calculator(args)
    atoms.calc = calc
    notes.setdefault("model_sha256", calc.parameters["model_sha256"])
    if notes["model_sha256"] != calc.parameters["model_sha256"]:
        raise InputError(f"{args.model} is not the model that the run in {args.output} began with")

    rng = np.random.default_rng(args.seed)
    if stored is None and args.repeat == supercell.ONCE:
        _set_velocities(args, atoms, rng)
    elif stored is None:
        _set_velocities_of_copies(args, atoms, rng)
    dynamics = ensembles.integrator(args, atoms, rng)
    physics.check_constraints(dynamics)
    ramps = ensembles.Ramps(args, dynamics, notes["ramp_steps"])
    directory = _open_directory(args, dynamics, stored)
    ramps.set_targets()
    dynamics.attach(ramps.set_targets)

    steps = notes["steps"]
    print(f"{len(atoms):,} atoms, {args.ensemble}, seed {args.seed}: from step {dynamics.nsteps} to {steps}")
    with directory.alone(), calc:  # the pool may be slow to start, so the directory is held first
        options.warn_of_unread_state(args, atoms)
        if dynamics.nsteps < steps:
            atoms.get_forces()  # only a run that can go on takes the old result away
            (args.output / _FINAL).unlink(missing_ok=True)
        show_progress(dynamics)
        run_until(
            steps,
            dynamics,
            directory,
            notes=notes,
            checkpoint_seconds=args.checkpoint_seconds,
            how_to_resume=f"run: gpcalc md --resume --output={shlex.quote(str(args.output))}",
        )
        write_structure(args.output / _FINAL, labelled(atoms))


def _set_velocities(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> None:
    """Prepare the velocities of a new run: keep those of the file, less any drift, or draw new ones."""
    has_temperature = args.temperature is not None
    is_redrawn = has_temperature and args.ensemble == "nve"  # there, the temperature can mean nothing else
    would_keep_drift = not is_redrawn and not ensembles.is_langevin(args)
    speed = physics.drift_speed(atoms)
    if speed and would_keep_drift:
        atoms.set_momenta(physics.without_drift(atoms.get_momenta(), atoms.get_masses()))
        print(f"Removed a drift of the centre of mass of {speed:.3g} Å/ps from the velocities", file=sys.stderr)
    if is_redrawn or (has_temperature and atoms.get_kinetic_energy() < _AT_REST):
        ensembles.draw_velocities(atoms, args.temperature[0], rng)


def _set_velocities_of_copies(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> None:
    """Draw new velocities for a supercell. With the same ones, its copies would move alike for ever."""
    if physics.drift_speed(atoms):
        atoms.set_momenta(physics.without_drift(atoms.get_momenta(), atoms.get_masses()))
    has_velocities = atoms.get_kinetic_energy() >= _AT_REST
    if args.temperature is None and not has_velocities:
        warn("all copies start at rest, so they will move alike for ever; --temperature would set them apart")
        return
    kelvin = atoms.get_temperature() if args.temperature is None else args.temperature[0]
    ensembles.draw_velocities(atoms, kelvin, rng)
    if has_velocities:
        print(f"Drew new velocities at {kelvin:.4g} K, so that the copies do not move alike", file=sys.stderr)


def _open_directory(args: argparse.Namespace, dynamics: MolecularDynamics, stored: Checkpoint | None) -> RunDirectory:
    """Open the run's directory, which gives the integrator its stored state.

    `stored` was read before the model was loaded, with no lock. The directory must still hold that checkpoint.
    """
    directory = RunDirectory(
        dynamics,
        args.output,
        resume=args.resume,
        overwrite=args.overwrite,
        frame_interval=args.frame_interval,
        log_interval=args.log_interval,
    )
    expected_step = None if stored is None else stored.header["step"]
    resumed_step = None if directory.resumed_header is None else directory.resumed_header["step"]
    if resumed_step != expected_step:
        raise InputError(f"another job has written to {args.output} since this one read it: start it again")
    return directory
