"""Frames that a teacher has labelled, as extended XYZ that says so."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ase.io
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from gpcalc.runtime.files import flush_to_disk

DIFFERENCES = "force_difference"  # the column of a failed frame that says how wrong the student was, in eV/Å


def teacher_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Describe a teacher by its calculator's parameters. The user's folders are nobody else's business."""
    names = [Path(name).name for name in parameters["model"].split(" + ")]
    facts = {"teacher": " + ".join(names), "teacher_sha256": parameters["model_sha256"]}
    return facts | {name: parameters[name] for name in ("head", "dispersion") if parameters[name]}


def labelled_frame(atoms: Atoms, results: Mapping[str, Any], info: Mapping[str, Any]) -> Atoms:
    """Return a copy of the atoms with a teacher's results. `info` must include what `teacher_of` gives."""
    frame = Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
    state = {name: atoms.info[name] for name in ("charge", "spin") if name in atoms.info}
    frame.info = {"labels": "model-labelled", **info, **state}
    names = ["energy", "forces"]
    if "stress" in results and atoms.pbc.any():
        names.append("stress")
    frame.calc = SinglePointCalculator(frame, **{name: results[name] for name in names})
    return frame


def append_frames(path: Path, frames: Sequence[Atoms]) -> None:
    """Add them to a file in one write, and wait until they are on the disk."""
    text = io.StringIO()
    ase.io.write(text, frames, format="extxyz", parallel=False)
    with path.open("a", encoding="utf-8") as file:
        file.write(text.getvalue())
    flush_to_disk(path)
