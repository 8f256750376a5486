"""The atoms and the options that `gpcalc md` starts with: those of a new run, or those of a stored one.

Whatever defines a run is kept in the notes of its checkpoints, as a dictionary:

    "options"       the value of every option in `_DEFAULTS`; these cannot change on a resume
    "steps"         how many to make in all
    "ramp_steps"    how many were first asked for; the ramps keep that length when the run is extended
    "start"         a fingerprint of the first structure, before any --repeat; see `resuming`
    "model_sha256"  the checksum of the model, which `md` adds
"""

import argparse
import os
import secrets
from typing import Any, NamedTuple

from ase import Atoms

from gpcalc.catalogue.source import resolve_model
from gpcalc.cli import options, other_run, supercell
from gpcalc.cli.labels import drop_labels
from gpcalc.cli.resuming import check_same_start, fingerprint
from gpcalc.cli.structures import read_frame
from gpcalc.errors import InputError
from gpcalc.runs.checkpoint import Checkpoint

# The options that define a run. Those that are not given a value here default to None.
_DEFAULTS: dict[str, Any] = dict.fromkeys(("temperature", "pressure", "thermostat", "seed", "charge", "spin"))
_DEFAULTS |= dict.fromkeys(options.PHYSICS)
_DEFAULTS |= dict.fromkeys(("hydrogen_mass", "inner", "inner_steps", "teacher", "difference_limit", "failed_frames"))
_DEFAULTS |= dict.fromkeys(("uncertain_frames", "save_above", "stop_above"))
_DEFAULTS |= {
    "save_interval": 10,
    "model": "sevennet-0",
    "dtype": "float32",
    "anisotropic": False,
    "ensemble": "nvt",
    "timestep": 1.0,  # fs
    "damping": 100.0,  # fs
    "frame_interval": 100,
    "log_interval": 10,
    "msd_interval": 0,
    "rdf_interval": 0,
    "rdf_cutoff": None,
    "heat_flux": 0,
    "check_interval": 0,
    "repeat": supercell.ONCE,
}
# A model may have moved, or may need more trust from a later gpcalc. The checksums of those that move the atoms are
# compared instead. The rest only watch.
_FOR_A_COMMITTEE = ("uncertain_frames", "save_above", "save_interval", "stop_above")
_MAY_CHANGE = ("model", "trust_checkpoint", "inner", "teacher", "difference_limit", "failed_frames", *_FOR_A_COMMITTEE)
_LARGEST_STUDENT = 10**7  # bytes; a larger file is not read an extra time


class Start(NamedTuple):
    """What a run starts or goes on with."""

    atoms: Atoms
    notes: dict[str, Any]


def from_file(args: argparse.Namespace) -> Start:
    """Begin a new run with the structure file or the other run that the command line names, and with its options.

    The atoms are not yet repeated.
    """
    if args.file is None or args.steps is None:
        message = "a new run needs a structure file and --steps"
        if args.resume:
            message = f"{args.output} has no checkpoint, and {message}"
        raise InputError(message)
    atoms, defaults = _read_input(args)
    defaults = defaults | _students_timestep(args, defaults)

    chosen = {}
    for name, default in defaults.items():
        given = getattr(args, name)
        chosen[name] = default if given is None else given
    if chosen["seed"] is None:
        chosen["seed"] = secrets.randbits(32)

    notes = {"options": chosen, "steps": args.steps, "ramp_steps": args.steps, "start": fingerprint(atoms)}
    atoms.info |= {name: chosen[name] for name in ("charge", "spin") if chosen[name] is not None}
    return Start(atoms, notes)


def _students_timestep(args: argparse.Namespace, defaults: dict[str, Any]) -> dict[str, float]:
    """Return the time step that a student has been made with, or as the inner model its longest safe outer step."""
    path = args.inner or args.model or defaults["model"]
    if args.timestep is not None or isinstance(path, list):
        return {}
    if not os.path.isfile(path) or os.path.getsize(path) > _LARGEST_STUDENT:
        return {}
    record = resolve_model(path).distillation
    if not record:
        return {}
    steps = 1 if args.inner is None else args.inner_steps or record["safe_inner_steps"]
    if steps is None:
        raise InputError(f"no safe outer step was found for {path}: give --timestep or --inner-steps")
    return {"timestep": steps * record["timestep_fs"]}


def _read_input(args: argparse.Namespace) -> tuple[Atoms, dict[str, Any]]:
    """Return the atoms of the structure file or of the other run, and the defaults of the options that go with them."""
    if not other_run.is_run(args.file):
        atoms = read_frame(args)
        drop_labels(atoms)
        return atoms, _DEFAULTS
    if args.output.exists() and args.output.samefile(args.file):
        raise InputError(f"a new run cannot replace {args.file}, which it starts from: choose another directory")
    atoms, model = other_run.read(args)
    return atoms, _DEFAULTS | other_run.model_options(args, model)


def from_checkpoint(args: argparse.Namespace, stored: Checkpoint) -> Start:
    """Go on with a stored run, after checking that the command line asks for nothing that contradicts it."""
    if not other_run.is_made_by_command(stored):
        raise InputError(f"{args.output} was made by a script, and only that can resume it")
    notes = stored.header["notes"]
    notes = notes | {"options": _resumed_options(args, _DEFAULTS | notes["options"])}  # an older run lacks some

    step = stored.header["step"]
    if args.steps is not None:
        if args.steps < step:
            raise InputError(
                f"the run in {args.output} is at step {step}, past --steps {args.steps}, which counts them all"
            )
        notes["steps"] = args.steps
    if args.file is not None:
        check_same_start(args, stored, notes)
    return Start(other_run.last_state(args.output, stored).atoms, notes)


def _resumed_options(args: argparse.Namespace, stored: dict[str, Any]) -> dict[str, Any]:
    """Return the stored options, with the changes that the command line makes and may make."""
    resumed = dict(stored)
    for name, value in stored.items():
        given = getattr(args, name)
        if given is None:
            continue
        if name in _MAY_CHANGE:
            resumed[name] = given
        elif given != value:
            raise InputError(f"--{name.replace('_', '-')} was {value} in this run, and cannot change on a resume")
    return resumed
