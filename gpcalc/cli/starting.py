"""The atoms and the options that `gpcalc md` starts with: from a structure file, or from a run's checkpoint.

Whatever defines a run is kept in the notes of its checkpoints, as a dictionary:

    "options"       the value of every option in `_DEFAULTS`; these cannot change on a resume
    "steps"         how many to make in all
    "ramp_steps"    how many were first asked for; the ramps keep that length when the run is extended
    "atoms"         the charge, spin and constraints, in ASE's JSON, since a checkpoint's atoms lack them
    "start"         a fingerprint of the first structure; see `resuming`
    "model_sha256"  the checksum of the model, which `md` adds
"""

import argparse
import secrets
import sys
from typing import Any, NamedTuple

from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio

from gpcalc.cli import options
from gpcalc.cli.labels import drop_labels
from gpcalc.cli.resuming import check_same_start, fingerprint
from gpcalc.cli.structures import describe, read_frame
from gpcalc.errors import InputError
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint

# The options that define a run. Those that are not given a value here default to None.
_DEFAULTS: dict[str, Any] = dict.fromkeys(("temperature", "pressure", "thermostat", "seed", "charge", "spin"))
_DEFAULTS |= dict.fromkeys(options.PHYSICS)
_DEFAULTS |= {
    "model": "sevennet-0",
    "dtype": "float32",
    "anisotropic": False,
    "ensemble": "nvt",
    "timestep": 1.0,  # fs
    "damping": 100.0,  # fs
    "frame_interval": 100,
    "log_interval": 10,
}
# The model may have moved, or may need more trust from a later gpcalc. `md` compares its checksum instead.
_MAY_CHANGE = ("model", "trust_checkpoint")


class Start(NamedTuple):
    """What a run starts or goes on with."""

    atoms: Atoms
    notes: dict[str, Any]


def from_file(args: argparse.Namespace) -> Start:
    """Begin a new run with the structure file and the options of the command line."""
    if args.file is None or args.steps is None:
        message = "a new run needs a structure file and --steps"
        if args.resume:
            message = f"{args.output} has no checkpoint, and {message}"
        raise InputError(message)
    atoms = read_frame(args)
    drop_labels(atoms)

    chosen = {}
    for name, default in _DEFAULTS.items():
        given = getattr(args, name)
        chosen[name] = default if given is None else given
    if chosen["seed"] is None:
        chosen["seed"] = secrets.randbits(32)

    extras = {
        "info": {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info},
        "constraints": [constraint.todict() for constraint in atoms.constraints],
    }
    notes = {
        "options": chosen,
        "steps": args.steps,
        "ramp_steps": args.steps,
        "atoms": jsonio.encode(extras),
        "start": fingerprint(atoms),
    }
    return Start(atoms, notes)


def from_checkpoint(args: argparse.Namespace, stored: Checkpoint) -> Start:
    """Go on with a stored run, after checking that the command line asks for nothing that contradicts it."""
    notes = stored.header["notes"]
    if not (isinstance(notes, dict) and "options" in notes and "ramp_steps" in notes):
        raise InputError(f"{args.output} was made by a script, and only that can resume it")
    notes = notes | {"options": _resumed_options(args, notes["options"])}

    step = stored.header["step"]
    if args.steps is not None:
        if args.steps < step:
            raise InputError(
                f"the run in {args.output} is at step {step}, past --steps {args.steps}, which counts them all"
            )
        notes["steps"] = args.steps
    if args.file is not None:
        check_same_start(args, stored, notes)

    atoms = stored.atoms()
    print(f"Read {args.output / CHECKPOINT}, step {step}: {describe(atoms)}", file=sys.stderr)
    extras = jsonio.decode(notes["atoms"])
    atoms.info = extras["info"]
    atoms.constraints = [dict2constraint(item) for item in extras["constraints"]]
    return Start(atoms, notes)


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
