"""VASP's POSCAR, put right for ASE's reader."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from ase.io.vasp import get_atomtypes

from gpcalc.cli.formats.elements import SYMBOLS, GivenElements, symbol
from gpcalc.errors import InputError, warn

_LATTICES = ("BCC", "BCT", "FCC", "HCP", "SC")  # they would pass for formulas
_FORMULA = re.compile(r"(?:[A-Z][a-z]?\d*)+")
_FLAG = re.compile(r"(?i)\.?([TF])(?:rue|alse)?\.?")
_REMEDY = "add one above the counts, or name them in order with --elements"


def tidy_lines(lines: Iterator[str], given: GivenElements, path: Path) -> Iterator[str]:
    head = list(itertools.islice(lines, 6))
    if len(head) < 6 or not (words := re.split("[!#]", head[5])[0].split()):
        raise InputError("its sixth line should hold the elements, or the counts of atoms")
    yield from head[:5]
    if words[0].isdigit():  # VASP 4 had no line of elements
        counts = list(itertools.takewhile(str.isdigit, words))
        yield " ".join(_elements(head[0], [int(count) for count in counts], given, path)) + "\n"
        yield " ".join(counts) + "\n"
    else:
        yield " ".join(symbol(re.split(r"[_/.]", word)[0]) for word in words) + "\n"
    for line in lines:  # ASE would take f and .FALSE. for atoms that may move
        words = line.split()
        flags = [_FLAG.fullmatch(word) for word in words[3:6]]
        if len(flags) == 3 and all(flags):
            line = " ".join([*words[:3], *(flag[1].upper() for flag in flags if flag)]) + "\n"
        yield line


def _elements(title: str, counts: list[int], given: GivenElements, path: Path) -> list[str]:
    if given.of_types:
        if len(given.of_types) != len(counts):
            raise InputError(f"it has {len(counts)} kinds of atom, but --elements names {len(given.of_types)}")
        return given.of_types
    in_title = _from_title(title, counts)
    for beside in (path.with_name(name + ending) for name in ("POTCAR", "OUTCAR") for ending in ("", ".gz", ".bz2")):
        if beside.is_file() and len(found := get_atomtypes(beside)) == len(counts):
            if in_title not in (None, found):
                raise InputError(f"it has no line of elements, and its title and {beside} disagree: {_REMEDY}")
            return found
    if in_title is None:
        raise InputError(
            f"it has no line of elements, and its title {title.strip()[:40]!r} does not give them: {_REMEDY}"
        )
    warn(f"{path} has no line of elements, so {' '.join(in_title)} is taken from its title")
    return in_title


def _from_title(title: str, counts: list[int]) -> list[str] | None:
    """Only if its symbols and formulas name exactly one element for each count, in proportions that fit."""
    terms: list[tuple[str, str]] = []
    for word in re.split(r"[\W_]+", title):
        found = re.findall(r"([A-Z][a-z]?)(\d*)", word)
        if word not in _LATTICES and _FORMULA.fullmatch(word) and all(name in SYMBOLS for name, _ in found):
            terms += found
    if len(terms) != len(counts):
        return None
    shares = [int(digits or 1) for _, digits in terms]
    if any(digits for _, digits in terms) and any(
        count * shares[0] != share * counts[0] for count, share in zip(counts, shares, strict=True)
    ):
        return None
    return [name for name, _ in terms]
