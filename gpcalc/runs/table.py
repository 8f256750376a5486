"""Read a log as columns of numbers: log.csv as a run writes it or as a spreadsheet saves it again, or ASE's log."""

import csv
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpcalc.errors import InputError
from gpcalc.runs.log import COLUMNS, OPTIONAL_COLUMNS
from gpcalc.runtime import text

Columns = dict[str, np.ndarray]  # by their names in log.csv; an empty cell is NaN

# The columns of ASE's log, and their names in gpcalc's. ASE gives energies either in total or per atom.
_ASE_COLUMNS = {
    "Time[ps]": "time_ps",
    "T[K]": "temperature_K",
    "Epot[eV]": "potential_eV",
    "Etot[eV]": "total_eV",
    "Epot/N[eV]": "potential_eV",
    "Etot/N[eV]": "total_eV",
}
_NAMES = {name.lower(): name for name in COLUMNS + OPTIONAL_COLUMNS}
_NAMES |= {name.lower(): ours for name, ours in _ASE_COLUMNS.items()}
_TIME = re.compile(r"(?i)\btime_ps\b|time\[ps\]")  # the title line is the first that names the time
_SEPARATORS = ",;\t|"
_NUMBER = re.compile(r"(?i)[-+]?((\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?|inf|nan)")


def read_log(path: Path) -> Columns:
    """Return those of gpcalc's columns that hold any number. Of a log that has no rows yet, there are none.

    Raises:
        InputError: The file is no log, or a row cannot be understood. The text then names its line.
    """
    lines = enumerate(text.read_lines(path), start=1)
    title = next((line for _, line in lines if _TIME.search(line)), "")
    separator = max(_SEPARATORS, key=title.count) if set(title) & set(_SEPARATORS) else None
    names = [_NAMES.get(cell.lower()) for cell in _cells(title, separator)]
    places = {name: place for place, name in enumerate(names) if name is not None}
    if "time_ps" not in places:
        if not path.stat().st_size:  # a run has only just made it
            return {}
        raise InputError(f"{path} has no rows under a title line with time_ps, or with the Time[ps] of ASE's log")

    numbers = _Numbers(path)
    rows = (
        [numbers.parse(cells[place], line_number) for place in places.values()]
        for line_number, cells in _rows(path, lines, title, separator)
        if cells[places["time_ps"]]
    )
    table = np.fromiter(rows, dtype=(float, (len(places),)))  # [rows, columns]
    return {name: values for name, values in zip(places, table.T, strict=True) if np.isfinite(values).any()}


def _cells(line: str, separator: str | None) -> list[str]:
    """Split a line. A separator of None stands for any white space, which ASE uses."""
    if separator is None:
        return line.split()
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _rows(
    path: Path, lines: Iterator[tuple[int, str]], title: str, separator: str | None
) -> Iterator[tuple[int, list[str]]]:
    """Yield the number and the cells of each line that is a row. There is a cell for every column of the title."""
    width = len(_cells(title, separator))
    for line_number, line in lines:
        if not line.strip() or line == title:  # ASE writes the title again whenever it appends a run
            continue
        cells = _cells(line, separator)
        if not line.endswith("\n"):  # the line may still be in the writing, and its last cell cut short
            if len(cells) < width:
                return
            cells[-1] = ""
        if separator is not None and any(cells[width:]):
            raise InputError(
                f"line {line_number} of {path} has {len(cells)} cells under {width} titles: "
                "were numbers saved with a comma, or two logs joined?"
            )
        yield line_number, cells + [""] * (width - len(cells))


class _Numbers:
    """Turns the cells of one file into numbers. Their decimal mark is a point or a comma, but the same in all."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marks: set[str] = set()

    def parse(self, cell: str, line_number: int) -> float:
        if not cell:
            return np.nan
        cell = cell.replace("\N{MINUS SIGN}", "-")
        self._marks.update(mark for mark in ".," if mark in cell)
        if len(self._marks) > 1 or not _NUMBER.fullmatch(cell):
            raise InputError(
                f"line {line_number} of {self._path} has {cell!r:.40}, which is not a plain number: "
                "save the log with one kind of decimal mark, and with no separators of thousands and no text"
            )
        return float(cell.replace(",", "."))
