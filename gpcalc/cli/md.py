"""Molecular dynamics that can be resumed after a kill at any moment."""

import argparse
import os
import secrets
import shlex
import sys
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio

from gpcalc.cli import ensembles, options
from gpcalc.cli.labels import drop_labels, labelled
from gpcalc.cli.resuming import check_same_start, fingerprint
from gpcalc.cli.structures import describe, read_frame
from gpcalc.cli.writing import write_structure
from gpcalc.errors import InputError
from gpcalc.progress import show_progress
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint
from gpcalc.runs.physics import drift_speed, remove_drift
from gpcalc.runs.run import CheckpointedRun

# What defines a run is stored with it, and cannot change on a resume.
_DEFAULTS: dict[str, Any] = dict.fromkeys(("temperature", "pressure", "thermostat", "seed", "charge", "spin"))
_DEFAULTS |= dict.fromkeys(options.PHYSICS) | {"model": "sevennet-0", "dtype": "float32", "anisotropic": False}
_DEFAULTS |= {"ensemble": "nvt", "timestep": 1.0, "damping": 100.0, "frame_interval": 100, "log_interval": 10}
_FINAL = "final.extxyz"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_structure(parser, one_frame=True, optional=True)
    options.add_output(parser, "the run's directory")
    add, ramp = parser.add_argument, "; several are joined by straight ramps of equal length"
    add("--resume", action="store_true", help="go on from the directory's checkpoint, or start if it has none")
    add("--steps", type=options.count, help="in all; more on a resume extend the run")
    add("--ensemble", choices=("nve", "nvt", "npt"), help="(default: nvt)")
    add("--temperature", type=options.number(float, 0), nargs="+", metavar="K", help=f"the target{ramp}")
    add("--pressure", type=options.number(float), nargs="+", metavar="GPA", help=f"for npt (default: 0){ramp}")
    add("--timestep", type=options.positive, metavar="FS", help="(default: 1)")
    add("--thermostat", choices=("langevin", "bussi", "nose-hoover"), help="for nvt (default: langevin)")
    add("--anisotropic", action="store_const", const=True, help="let npt change the cell's shape")
    add("--damping", type=options.positive, metavar="FS", help="the thermostat's time constant (default: 100)")
    add("--seed", type=options.count, help="(default: drawn at random, and printed)")
    add("--frame-interval", type=options.count, metavar="STEPS", help="0 for no trajectory (default: 100)")
    add("--log-interval", type=options.count, metavar="STEPS", help="0 for no log (default: 10)")
    add("--checkpoint-seconds", type=options.number(float, 0), default=300.0, metavar="S", help="(default: 300)")
    options.add_calculator(parser)


def _begin(args: argparse.Namespace) -> tuple[Atoms, dict[str, Any]]:
    if args.file is None or args.steps is None:
        absent = f"{args.output} has no checkpoint, and " * args.resume
        raise InputError(f"{absent}a new run needs a structure file and --steps")
    atoms = read_frame(args)
    drop_labels(atoms)
    chosen = {
        name: default if getattr(args, name) is None else getattr(args, name) for name, default in _DEFAULTS.items()
    }
    chosen["seed"] = secrets.randbits(32) if args.seed is None else args.seed
    info = {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info}
    extras = jsonio.encode({"info": info, "constraints": [constraint.todict() for constraint in atoms.constraints]})
    notes = {"options": chosen, "steps": args.steps, "ramp_steps": args.steps, "atoms": extras}
    return atoms, notes | {"start": fingerprint(atoms)}


def _take_up(args: argparse.Namespace, stored: Checkpoint) -> tuple[Atoms, dict[str, Any]]:
    notes, atoms = stored.header["notes"], stored.atoms()
    if not (isinstance(notes, dict) and {"options", "ramp_steps"} <= notes.keys()):
        raise InputError(f"{args.output} was made by a script, and only that can resume it")
    for name, value in notes["options"].items():
        # The model may have moved, or need more trust from a later gpcalc. Its checksum is compared later.
        if name in ("model", "trust_checkpoint") and getattr(args, name) is not None:
            notes["options"][name] = getattr(args, name)
        elif getattr(args, name) not in (None, value):
            raise InputError(f"--{name.replace('_', '-')} was {value} in this run, and cannot change on a resume")
    step = stored.header["step"]
    if args.steps is not None and args.steps < step:
        raise InputError(
            f"the run in {args.output} is at step {step}, past --steps {args.steps}, which counts them all"
        )
    if args.file is not None:
        check_same_start(args, stored, notes)
    print(f"Read {args.output / CHECKPOINT}, step {step}: {describe(atoms)}", file=sys.stderr)
    extras = jsonio.decode(notes["atoms"])
    atoms.info, atoms.constraints = extras["info"], [dict2constraint(item) for item in extras["constraints"]]
    return atoms, notes | ({} if args.steps is None else {"steps": args.steps})


def _set_velocities(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> None:
    is_langevin = args.ensemble == "nvt" and args.thermostat in (None, "langevin")
    is_redrawn = args.ensemble == "nve" and args.temperature
    if not (is_langevin or is_redrawn) and (speed := drift_speed(atoms)):  # the others would keep it for ever
        remove_drift(atoms)
        print(f"Removed a drift of the centre of mass of {speed:.3g} Å/ps from the velocities", file=sys.stderr)
    if is_redrawn or (args.temperature and atoms.get_kinetic_energy() < 1e-12):
        ensembles.draw_velocities(atoms, args.temperature[0], rng)


def execute(args: argparse.Namespace) -> None:
    if args.model is not None and os.path.isfile(args.model):
        args.model = os.path.abspath(args.model)  # a resume may come from another directory
    stored = Checkpoint.load(args.output) if args.resume else None
    atoms, notes = _take_up(args, stored) if stored else _begin(args)
    vars(args).update(notes["options"], ramp_steps=notes["ramp_steps"])
    ensembles.check_ensemble(args, atoms)
    atoms.calc = calc = options.calculator(args)
    if notes.setdefault("model_sha256", calc.parameters["model_sha256"]) != calc.parameters["model_sha256"]:
        raise InputError(f"{args.model} is not the model that the run in {args.output} began with")

    rng = np.random.default_rng(args.seed)
    if not stored:
        _set_velocities(args, atoms, rng)
    dynamics, set_targets = ensembles.integrator(args, atoms, rng)
    names = "resume", "overwrite", "frame_interval", "log_interval", "checkpoint_seconds"
    run = CheckpointedRun(dynamics, args.output, **{name: getattr(args, name) for name in names})
    if dynamics.nsteps != (stored.header["step"] if stored else 0) or (run.notes is None) != (stored is None):
        raise InputError(f"another job has written to {args.output} since this one read it: start it again")
    run.notes, run._how_to_resume = notes, f"run: gpcalc md --resume --output={shlex.quote(str(args.output))}"
    set_targets()
    dynamics.attach(set_targets)
    print(f"{len(atoms):,} atoms, {args.ensemble}, seed {args.seed}: from step {dynamics.nsteps} to {notes['steps']}")
    with run._alone(), calc:  # the pool may be slow to start
        options.warn_of_unread_state(args, atoms)
        if dynamics.nsteps < notes["steps"]:
            atoms.get_forces()  # only a run that can go on takes the old result away
            (args.output / _FINAL).unlink(missing_ok=True)
        show_progress(dynamics)
        run.run(notes["steps"])
        write_structure(args.output / _FINAL, labelled(atoms))
