"""The table that `gpcalc run` and `gpcalc relax` can write: CSV, with one row for each structure."""

import argparse
import contextlib
import csv
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
from ase import Atoms

from gpcalc.calculator import GPCalculator, is_committee
from gpcalc.cli import options
from gpcalc.errors import InputError
from gpcalc.relaxation import symmetry
from gpcalc.runtime.files import replacing

_COLUMNS = (
    "source",
    "frame",
    "name",
    "formula",
    "energy_per_atom_eV",
    "volume_A3",
    "largest_force_eV_A",
    "steps",
    "converged",
    "space_group",
    "error",
)
_DEVIATION = "largest_force_deviation_eV_A"  # only for a committee
_NAMES = ("name", "label", "comment")  # the entries of a frame's info that may name it

_BEGINS_A_FORMULA = re.compile(r"\s*[=+\-@'\"＝＋－＠]|[\t\r\n]")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# A truth value, an error's name, or digits with nothing but signs, months, an exponent or the time of day.
_LOOKS_LIKE_A_VALUE = re.compile(rf"(?i)\s*(?:true|false|#.*|(?=.*\d)(?:\d\s*(?:[ap]m?\b|[etz])|[\W\d]|{_MONTH})*+)\s*")


def as_text(text: str) -> str:
    """Put an apostrophe before what a spreadsheet would run as a formula, or turn into a number or a date."""
    text = text.encode(errors="backslashreplace").decode()  # a file's name need not be valid Unicode
    if _BEGINS_A_FORMULA.match(text) or _LOOKS_LIKE_A_VALUE.fullmatch(text):
        return f"'{text}"
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare --table, and the tolerance of its space groups."""
    parser.add_argument("--table", type=Path, metavar="CSV", help="also write a row for each structure to this file")
    tolerance = "how far atoms may be from the space group that the table names (default: %(default)s)"
    parser.add_argument("--symprec", type=options.positive, default=0.05, metavar="Å", help=tolerance)


def check(args: argparse.Namespace) -> None:
    """Refuse a table that cannot or may not be written."""
    if args.table is None:
        return
    if args.table.suffix.lower() != ".csv":
        raise InputError(f"the table is written as CSV, so its name must end in .csv, which {args.table} does not")
    options.check_writing(args.table, args.overwrite)


class Table:
    """With no file, it takes rows and writes nothing."""

    def __init__(self, file: IO[str] | None, with_deviation: bool, tolerance: float) -> None:
        self._tolerance = tolerance
        self._writer = None
        if file is not None:
            columns = [*_COLUMNS, _DEVIATION] if with_deviation else _COLUMNS
            self._writer = csv.DictWriter(file, columns, quoting=csv.QUOTE_NONNUMERIC)
            self._writer.writeheader()

    def add(self, source: Path, index: int, frame: Atoms, is_relaxed: bool) -> None:
        """Add the row of a frame as the output has it."""
        if self._writer is None:
            return
        name = next((frame.info[key] for key in _NAMES if key in frame.info), "")
        row: dict[str, Any] = {
            "frame": index,
            "volume_A3": _rounded(frame.cell.volume) if frame.cell.volume > 0 else "",
        }
        texts = {"source": source, "name": name, "formula": frame.get_chemical_formula("metal")}
        if frame.calc is None:
            texts["error"] = frame.info["error"]
        else:
            row["energy_per_atom_eV"] = _rounded(frame.get_potential_energy() / len(frame))
            row["largest_force_eV_A"] = _rounded(np.linalg.norm(frame.get_forces(), axis=1).max())
            texts["space_group"] = _space_group(frame, self._tolerance)
            if is_relaxed:
                row |= {"steps": frame.info["steps"], "converged": frame.info["converged"]}
            if _DEVIATION in self._writer.fieldnames:
                row[_DEVIATION] = _rounded(frame.arrays["force_deviation"].max())
        self._writer.writerow(row | {column: as_text(str(text)) for column, text in texts.items()})

    def add_unreadable(self, source: Path, error: str) -> None:
        """Add the row of a file, or of the rest of one, that could not be read."""
        if self._writer is not None:
            self._writer.writerow({"source": as_text(str(source)), "error": as_text(error)})


@contextlib.contextmanager
def writing(args: argparse.Namespace, calc: GPCalculator) -> Iterator[Table]:
    """The file appears when the block ends well. Its byte order mark tells spreadsheets that it is UTF-8."""
    with_deviation = is_committee(calc)
    if args.table is None:
        yield Table(None, with_deviation, args.symprec)
        return
    os.environ.setdefault("SPGLIB_WARNING", "OFF")  # it would print each attempt that it gives up
    with replacing(args.table) as partial_file, partial_file.open("w", encoding="utf-8-sig", newline="") as file:
        yield Table(file, with_deviation, args.symprec)


def _rounded(value: float) -> float:
    return float(f"{value:.10g}")


def _space_group(frame: Atoms, tolerance: float) -> str:
    if not frame.pbc.all() or len(frame) > symmetry.MOST_ATOMS:
        return ""
    group = symmetry.find_group(frame.cell.array, frame.positions, frame.numbers, tolerance)
    return "" if group is None else f"{group.international} ({group.number})"
