"""VASP's POSCAR, corrected for ASE's reader.

Its first five lines are a title, a scale and three cell vectors. The sixth names the elements, and the seventh counts
the atoms of each. Files from VASP 4 lack the line of elements.
"""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ase.io.vasp import get_atomtypes

from gpcalc.errors import InputError, warn
from gpcalc.formats.elements import SYMBOLS, GivenElements, symbol

_LATTICES = ("BCC", "BCT", "FCC", "HCP", "SC")  # they would pass for formulas
_FORMULA = re.compile(r"(?:[A-Z][a-z]?\d*)+")
_FLAG = re.compile(r"(?i)\.?([TF])(?:rue|alse)?\.?")  # Fortran's ways to write true and false
_FILES_WITH_ELEMENTS = ("POTCAR", "POTCAR.gz", "POTCAR.bz2", "OUTCAR", "OUTCAR.gz", "OUTCAR.bz2")
_REMEDY = "add one above the counts, or name them in order with --elements"


def tidy_lines(lines: Iterator[str], given: GivenElements, path: Path) -> Iterator[str]:
    """Yield the corrected lines of the file at `path`. They always include a line of plain element symbols."""
    title_and_cell = list(itertools.islice(lines, 5))
    sixth_line = next(lines, "")
    words = re.split("[!#]", sixth_line)[0].split()
    if not words:
        raise InputError("its sixth line should hold the elements, or the counts of atoms")
    yield from title_and_cell
    if words[0].isdigit():
        counts = [int(word) for word in itertools.takewhile(str.isdigit, words)]
        yield " ".join(_missing_elements(title_and_cell[0], counts, given, path)) + "\n"
        yield " ".join(map(str, counts)) + "\n"
    else:
        # VASP may write the potential's whole name, such as Fe_pv or Fe/7a3c.
        yield " ".join(symbol(re.split(r"[_/.]", word)[0]) for word in words) + "\n"
    for line in lines:
        yield _with_plain_flags(line)


def _with_plain_flags(line: str) -> str:
    """Write the three flags after a position as T or F. ASE would take f and .FALSE. for atoms that may move."""
    words = line.split()
    flags = [found[1].upper() for found in map(_FLAG.fullmatch, words[3:6]) if found]
    if len(flags) < 3:
        return line
    return " ".join(words[:3] + flags) + "\n"


def _missing_elements(title: str, counts: list[int], given: GivenElements, path: Path) -> list[str]:
    """Return an element for each count: from --elements, or from VASP's files beside this one, or from its title."""
    if given.of_types:
        if len(given.of_types) != len(counts):
            raise InputError(f"it has {len(counts)} kinds of atom, but --elements names {len(given.of_types)}")
        return given.of_types

    in_title = _elements_in_title(title, counts)
    for name in _FILES_WITH_ELEMENTS:
        beside = path.with_name(name)
        in_file = get_atomtypes(beside) if beside.is_file() else []
        if len(in_file) != len(counts):
            continue
        if in_title is not None and in_title != in_file:
            raise InputError(f"it has no line of elements, and its title and {beside} disagree: {_REMEDY}")
        return in_file

    if in_title is None:
        raise InputError(
            f"it has no line of elements, and its title {title.strip()[:40]!r} does not give them: {_REMEDY}"
        )
    warn(f"{path} has no line of elements, so {' '.join(in_title)} is taken from its title")
    return in_title


def _elements_in_title(title: str, counts: list[int]) -> list[str] | None:
    """Return the elements of a title that names exactly one for each count, in proportions that fit, or else None."""
    terms: list[tuple[str, str]] = []  # TiO2 gives ("Ti", "") and ("O", "2")
    for word in re.split(r"[\W_]+", title):
        if word in _LATTICES or not _FORMULA.fullmatch(word):
            continue
        found = re.findall(r"([A-Z][a-z]?)(\d*)", word)
        if all(name in SYMBOLS for name, _ in found):
            terms += found
    if len(terms) != len(counts):
        return None

    states_proportions = any(digits for _, digits in terms)
    shares = [int(digits or 1) for _, digits in terms]
    are_in_proportion = all(count * shares[0] == share * counts[0] for count, share in zip(counts, shares, strict=True))
    if states_proportions and not are_in_proportion:
        return None
    return [name for name, _ in terms]
