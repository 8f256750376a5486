"""Read the last state of a run, and its model, for a new run of `gpcalc md` to start from. Nothing is written."""

import argparse
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
from ase import Atoms

from gpcalc.catalogue.entries import find_entry
from gpcalc.catalogue.source import resolve_model
from gpcalc.cli.structures import describe
from gpcalc.errors import InputError, warn
from gpcalc.runs import system
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint
from gpcalc.runs.outputs import TRAJECTORY


class LastState(NamedTuple):
    """Where a run has got to."""

    atoms: Atoms
    model: dict[str, Any] | None  # as `system.model_of` gives it, if the run records one of gpcalc's


def is_run(path: Path) -> bool:
    """Whether a path is a run's directory."""
    return (path / CHECKPOINT).is_file()


def is_made_by_command(stored: Checkpoint) -> bool:
    """Whether a checkpoint's notes are those of `gpcalc md`. A script's may be anything."""
    notes = stored.header["notes"]
    return isinstance(notes, dict) and "options" in notes and "ramp_steps" in notes


def last_state(folder: Path, stored: Checkpoint) -> LastState:
    """Return the atoms of a folder's checkpoint, with their constraints, charge and spin, and describe them."""
    atoms = stored.atoms()
    print(f"Read {folder / CHECKPOINT}, step {stored.header['step']}: {describe(atoms)}", file=sys.stderr, flush=True)
    if "atoms" in stored.header:
        system.apply_extras(atoms, stored.header["atoms"])
        return LastState(atoms, stored.header["model"])

    # Version 1 of the format has the rest in the command's notes, and for a script only in the trajectory.
    if is_made_by_command(stored):
        notes = stored.header["notes"]
        system.apply_extras(atoms, notes["atoms"])
        return LastState(atoms, system.model_of(notes["options"] | {"model_sha256": notes["model_sha256"]}))
    frame = _last_frame(folder)
    if frame is None:
        warn(f"{folder} has no readable trajectory, so any constraints, charge and spin that its script set are lost")
        return LastState(atoms, None)
    system.apply_extras(atoms, system.encode_extras(frame))
    return LastState(atoms, system.model_of(frame.calc.parameters))


def _last_frame(folder: Path) -> Atoms | None:
    try:
        frame = ase.io.read(folder / TRAJECTORY, index=-1, do_not_split_by_at_sign=True)
    except Exception:  # a missing or damaged file can fail in any way
        return None
    return frame if isinstance(frame, Atoms) else None


def read(args: argparse.Namespace) -> LastState:
    """Return the last state of the run that stands in place of the structure file."""
    if args.frame is not None:
        raise InputError(f"a run gives only its last state: for --frame, name {args.file / TRAJECTORY} instead")
    stored = Checkpoint.load(args.file)
    if stored is None:
        raise InputError(f"{args.file} has no checkpoint any more")
    step = stored.header["step"]
    if is_made_by_command(stored) and step < stored.header["notes"]["steps"]:
        warn(f"the run in {args.file} is not finished: it has saved step {step} of {stored.header['notes']['steps']}")
    return last_state(args.file, stored)


def model_options(args: argparse.Namespace, model: dict[str, Any] | None) -> dict[str, Any]:
    """Return the options that the new run takes over from the other run's model, and say which they are.

    A head and a dispersion belong to their model, so they are left behind if --model names another.
    """
    if model is None:
        if args.model is None:
            raise InputError(f"the run in {args.file} does not record a model of gpcalc's: name one with --model")
        return {}
    members = system.names_in(model["model"])
    if args.model is None:
        _check_still_there(args.file, members, model["model_sha256"])
    model = model | {"model": members if len(members) > 1 else members[0]}
    is_same_model = args.model is None or resolve_model(args.model).sha256 == model["model_sha256"]
    names = ("model", "head", "dispersion", "dtype") if is_same_model else ("dtype",)
    taken = {name: model[name] for name in names if getattr(args, name) is None and model[name] is not None}
    if taken:
        print(f"As in {args.file}: {' '.join(_as_flags(taken))}", file=sys.stderr)
    return taken


def _as_flags(values: dict[str, Any]) -> Iterator[str]:
    for name, value in values.items():
        for item in value if isinstance(value, list) else [value]:
            yield f"--{name} {item or '-'}"


def _check_still_there(folder: Path, names: list[str], checksum: str) -> None:
    """Refuse to take over a model's name if it no longer stands for the same weights."""
    for name in names:
        if not os.path.isfile(name) and find_entry(name) is None:
            raise InputError(f"the run in {folder} used the model {name}, which is no file here: name one with --model")
    if resolve_model(names).sha256 != checksum:
        name = " + ".join(names)
        raise InputError(f"{name} has changed since the run in {folder} used it: name the model with --model")
