"""XYZ and extended XYZ, put right for ASE's reader. Lines end in a newline."""

import itertools
import re
from collections.abc import Iterator

from gpcalc.cli.formats.elements import GivenElements, symbol
from gpcalc.errors import InputError, warn

# ASE knows these in one spelling only, and takes any other for the user's own data.
_KEYS = {name.lower(): name for name in ("Lattice", "Properties", "pbc", "charge", "spin")}
_COLUMNS = {name.lower(): name for name in ("species", "pos", "move_mask", "masses", "momenta")}
_QUOTED_OR_KEY = re.compile(r'"(?:\\.|[^"\\])*"|(?<![^\s,;])(\w+)(?=\s*=)')
_PROPERTIES = re.compile(r"(?<!\S)Properties\s*=\s*\"?([^\s\"]+)")


def tidy_lines(lines: Iterator[str], given: GivenElements) -> Iterator[str]:
    """ASE would stop in silence at a blank line between frames."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if line.startswith("VEC"):
            yield line
        elif line.strip():
            if not line.strip().isdigit():
                raise InputError(f"line {number} should be a count of atoms, but is {line.strip()[:60]!r}")
            frame = list(itertools.islice(numbered, int(line) + 1))
            if len(frame) <= int(line):
                raise InputError(f"line {number} announces {int(line)} atoms, but {max(len(frame) - 1, 0)} follow")
            comment = _tidy_comment(frame[0][1].strip(), [row for _, row in frame[1:]])
            columns = _PROPERTIES.search(comment)
            starts_with_symbol = columns is None or columns[1].startswith("species:")
            yield from (line, f"{comment}\n")
            for place, row in frame[1:]:
                if len(words := row.split(maxsplit=1)) < 2:
                    raise InputError(f"line {place} should be an atom, but is {row.strip()[:60]!r}")
                if starts_with_symbol:
                    name = given.of_type(int(words[0])) if words[0].isdigit() else symbol(words[0])
                    row = f"{name} {words[1]}"
                yield row


def _tidy_comment(comment: str, rows: list[str]) -> str:
    if "=" in comment:
        comment = _QUOTED_OR_KEY.sub(lambda found: _KEYS.get((found[1] or "").lower(), found[0]), comment)
    elif comment:
        comment = 'comment="' + re.sub(r'["\\]', r"\\\g<0>", comment) + '"'
    if not re.search(r"(?<!\S)Lattice\s*=", comment) and re.search(r"(?i)\b(cell|lattice|box)\b\W.*\d\.\d", comment):
        warn('a comment line speaks of a cell, but only Lattice="ax ay az bx by bz cx cy cz" is read as one')

    if columns := _PROPERTIES.search(comment):
        fields = columns[1].split(":")
        fields[::3] = [_COLUMNS.get(name.lower(), name) for name in fields[::3]]
        fields[1::3] = [kind.upper() for kind in fields[1::3]]
        if not {"pos", "positions"} & set(fields[::3]):
            raise InputError(f"its Properties={columns[1]} has no column pos, for the positions")
        return comment[: columns.start(1)] + ":".join(fields) + comment[columns.end(1) :]
    return f"{_unnamed_columns(rows)} {comment}".strip()


def _unnamed_columns(rows: list[str]) -> str:
    """A Properties entry that keeps what follows the positions, word for word."""
    if not rows or (count := len(rows[0].split())) <= 4 or any(len(row.split()) != count for row in rows):
        return ""
    return "Properties=species:S:1:pos:R:3" + "".join(f":column_{n}:S:1" for n in range(5, count + 1))
