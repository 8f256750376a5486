"""Molecular dynamics that can be resumed after a kill at any moment."""

import argparse
import os
import shlex
import sys
from functools import partial
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.md.md import MolecularDynamics

from gpcalc.cli import ase_integrators, ensembles, masses, options, starting, supercell, velocities
from gpcalc.cli.labels import labelled
from gpcalc.cli.writing import write_structure
from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import InputError
from gpcalc.progress import show_progress
from gpcalc.runs import physics
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint
from gpcalc.runs.directory import RunDirectory
from gpcalc.runs.green_kubo import write_table
from gpcalc.runs.integrators import ON_RANKS
from gpcalc.runs.log import write_deviations, write_differences
from gpcalc.runs.loop import run_until

_FINAL = "final.extxyz"
_FLUX_TABLE = "heat_flux.csv"
_DIFFERENCES_TABLE = "force_differences.csv"
_DEVIATIONS_TABLE = "force_deviations.csv"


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
    add("--timestep", type=options.positive, metavar="FS", help="(default: 1, or what suits a student)")
    heavier = "give bonded hydrogen atoms this mass, at their partners' cost"
    add("--hydrogen-mass", type=options.positive, metavar="U", help=heavier)
    add("--thermostat", choices=("langevin", "bussi", "nose-hoover"), help="for nvt (default: langevin)")
    add("--anisotropic", action="store_const", const=True, help="let npt change the cell's shape")
    add("--damping", type=options.positive, metavar="FS", help="the thermostat's time constant (default: 100)")
    add("--seed", type=options.count, help="(default: drawn at random, and printed)")
    add("--frame-interval", type=options.count, metavar="STEPS", help="0 for no trajectory (default: 100)")
    add("--log-interval", type=options.count, metavar="STEPS", help="0 for no log (default: 10)")
    between = "between samples of the {}, which `gpcalc plot` shows (default: none)"
    add("--msd-interval", type=options.count, metavar="STEPS", help=between.format("mean squared displacements"))
    add("--rdf-interval", type=options.count, metavar="STEPS", help=between.format("radial distribution functions"))
    add("--rdf-cutoff", type=options.positive, metavar="Å", help="how far those reach (default: 8)")
    add("--heat-flux", type=options.count, metavar="STEPS", help=between.format("heat flux, for the conductivity"))
    add("--checkpoint-seconds", type=options.not_negative, default=300.0, metavar="S", help="(default: 300)")

    add = parser.add_argument_group("students", "small models that `gpcalc distil` has made").add_argument
    add("--inner", metavar="FILE", help="a student for multiple time steps; --timestep is then the outer step")
    add("--inner-steps", type=options.count_from_one, metavar="N", help="in each outer step (default: the student's)")
    add("--check-interval", type=options.count, metavar="STEPS", help="between checks of a student that is the --model")
    add("--teacher", metavar="MODEL", help="for those checks (default: the student's own, if that has a name)")
    limit = "of an atom's force from the teacher's, before a warning (default: the range of the student's training)"
    add("--difference-limit", type=options.positive, metavar="EV/Å", help=limit)
    add("--failed-frames", metavar="FILE", help="an .xyz file, to which frames beyond that limit are added")

    add = parser.add_argument_group(
        "committees", "with --model several times, the log has their deviation"
    ).add_argument
    add("--uncertain-frames", metavar="FILE", help="an .xyz file, to which frames that need labels are added")
    add("--save-above", type=options.positive, metavar="EV/Å", help="the force deviation from which on they do")
    add("--save-interval", type=options.count_from_one, metavar="STEPS", help="the fewest between them (default: 10)")
    add("--stop-above", type=options.positive, metavar="EV/Å", help="the force deviation at which the run stops")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Start or resume the run in the output directory, and write its last structure once all steps are made."""
    _make_paths_absolute(args)
    if args.repeat is not None:
        args.repeat = supercell.along_each_vector(args.repeat)
    stored = Checkpoint.load(args.output) if args.resume else None
    if stored is None:
        atoms, notes = starting.from_file(args)
    else:
        atoms, notes = starting.from_checkpoint(args, stored)
    vars(args).update(notes["options"])  # from here on, the defaults and the stored options are filled in
    ensembles.check_ensemble(args, atoms)
    ensembles.check_statistics(args, atoms)
    ensembles.check_students(args, atoms)
    ensembles.check_committee(args, atoms)

    if stored is None and args.hydrogen_mass is not None:
        masses.repartition(atoms, args.hydrogen_mass)

    calc = options.calculator(args)
    if stored is None and args.repeat != supercell.ONCE:
        atoms = supercell.repeated(args, atoms, calc)
    atoms.calc = calc
    notes.setdefault("model_sha256", calc.parameters["model_sha256"])
    if notes["model_sha256"] != calc.parameters["model_sha256"]:
        raise InputError(f"{calc.parameters['model']} is not the model that the run in {args.output} began with")

    rng = np.random.default_rng(args.seed)
    if stored is None:
        velocities.prepare(args, atoms, rng)
    dynamics: MolecularDynamics
    if _is_on_ranks(atoms, stored):
        dynamics = ensembles.on_ranks(args, atoms, notes["ramp_steps"])
        directory = _open_directory(args, dynamics, stored)
    else:
        dynamics = ase_integrators.integrator(args, atoms, rng)
        physics.check_constraints(dynamics)
        ramps = ase_integrators.Ramps(args, dynamics, notes["ramp_steps"])
        directory = _open_directory(args, dynamics, stored)
        ramps.set_targets()
        dynamics.attach(ramps.set_targets)

    steps = notes["steps"]
    print(f"{len(atoms):,} atoms, {args.ensemble}, seed {args.seed}: from step {dynamics.nsteps} to {steps}")
    with directory.alone(), calc:  # the pool may be slow to start, so the directory is held first
        options.warn_of_unread_state(args, atoms, calc)
        show_progress(dynamics)
        run_until(
            steps,
            dynamics,
            directory,
            notes=notes,
            checkpoint_seconds=args.checkpoint_seconds,
            how_to_resume=f"run: gpcalc md --resume --output={shlex.quote(str(args.output))}",
            on_start=partial(_remove_last_results, args.output) if dynamics.nsteps < steps else None,
        )
        write_structure(args.output / _FINAL, labelled(atoms))
        if isinstance(dynamics, Dynamics) and args.heat_flux:
            write_table(args.output / _FLUX_TABLE, dynamics.get_heat_flux())
        if isinstance(dynamics, Dynamics) and (args.inner or args.check_interval):
            write_differences(args.output / _DIFFERENCES_TABLE, dynamics.get_force_differences(), dynamics.dt)
        if isinstance(dynamics, Dynamics) and isinstance(args.model, list):
            write_deviations(args.output / _DEVIATIONS_TABLE, dynamics.get_force_deviations(), dynamics.dt)


def _make_paths_absolute(args: argparse.Namespace) -> None:
    """A resume may come from another directory."""

    def located(model: str) -> str:
        return os.path.abspath(model) if os.path.isfile(model) else model

    for name in ("model", "inner", "teacher"):
        given = getattr(args, name)
        if given is not None:
            setattr(args, name, list(map(located, given)) if isinstance(given, list) else located(given))
    for name in ("failed_frames", "uncertain_frames"):
        if getattr(args, name) is not None:
            setattr(args, name, os.path.abspath(getattr(args, name)))


def _remove_last_results(folder: Path) -> None:
    """Only a run that can go on takes away what an earlier end has left."""
    for name in (_FINAL, _FLUX_TABLE, _DIFFERENCES_TABLE, _DEVIATIONS_TABLE):
        (folder / name).unlink(missing_ok=True)


def _is_on_ranks(atoms: Atoms, stored: Checkpoint | None) -> bool:
    """Whether the run uses `Dynamics`. If it uses one of ASE's integrators instead, say why."""
    if stored is not None:
        name = stored.header["integrator"]
        if name != ON_RANKS:
            print(f"The run goes on with ASE's {name}, which began it", file=sys.stderr)
        return name == ON_RANKS
    constraint = ensembles.constraint_for_ase(atoms)
    if constraint:
        note = f"The ranks cannot keep the constraint {constraint}, so the run uses ASE's integrator, which is slower"
        print(note, file=sys.stderr)
    return constraint is None


def _open_directory(args: argparse.Namespace, dynamics: MolecularDynamics, stored: Checkpoint | None) -> RunDirectory:
    """Open the run's directory, which gives the integrator its stored state.

    `stored` was read before the model was loaded, with no lock. The directory must still hold that checkpoint.
    """
    overtaken = InputError(f"another job has written to {args.output} since this one read it: start it again")
    if args.resume and stored is None and (args.output / CHECKPOINT).exists():
        raise overtaken  # that run has a seed of its own, and the refusal would otherwise blame that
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
        raise overtaken
    return directory
