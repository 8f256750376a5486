"""XYZ and extended XYZ, corrected for ASE's reader.

A frame is a line with the count of atoms, a comment line, and a line for each atom. In extended XYZ the comment is a
list of key=value entries, and the entry `Properties` names the columns, as in `species:S:1:pos:R:3`.
"""

import itertools
import re
from collections.abc import Iterator

from ase.io.extxyz import key_val_str_to_dict

from gpcalc.errors import InputError, warn
from gpcalc.formats.elements import GivenElements, symbol

# ASE knows these in one spelling only, and takes any other for the user's own data.
_KEYS = {name.lower(): name for name in ("Lattice", "Properties", "pbc", "charge", "spin")}
_COLUMNS = {name.lower(): name for name in ("species", "pos", "move_mask", "masses", "momenta")}

# Quoted text is matched as a whole, so that nothing inside it is taken for a key.
_QUOTED = r'"(?:\\.|[^"\\])*"'
_QUOTED_OR_KEY = re.compile(_QUOTED + r"|(?<![^\s,;])(?P<key>\w+)(?=\s*=)")
_QUOTED_OR_NAME = re.compile(
    _QUOTED + r'|(?<!\S)(?P<key>name|label|comment)\s*=\s*(?P<text>"[\w.,+ -]+"|[\w.,+-]+(?!\S))'
)
_PROPERTIES = re.compile(r"(?<!\S)Properties\s*=\s*\"?([^\s\"]+)")
_LATTICE = re.compile(r"(?<!\S)Lattice\s*=")
_CELL_IN_WORDS = re.compile(r"(?i)\b(cell|lattice|box)\b\W.*\d\.\d")
_PLAIN_COLUMNS = 4  # the symbol and the position


def tidy_lines(lines: Iterator[str], given: GivenElements) -> Iterator[str]:
    """Yield the corrected lines. Blank ones between frames go, since ASE would stop at them without a word."""
    numbered = enumerate(lines, start=1)
    for number, line in numbered:
        if line.startswith("VEC"):  # a cell vector after the atoms, which ASE reads
            yield line
            continue
        text = line.strip()
        if not text:
            continue
        if not text.isdigit():
            raise InputError(f"line {number} should be a count of atoms, but is {text[:60]!r}")
        count = int(text)
        frame = [row for _, row in itertools.islice(numbered, count + 1)]
        if len(frame) < count + 1:
            raise InputError(f"line {number} announces {count} atoms, but {len(frame[1:])} follow")

        rows = frame[1:]
        comment = _tidy_comment(frame[0].strip(), rows)
        yield line
        yield f"{comment}\n"
        yield from _tidy_rows(rows, comment, given, first_number=number + 2)


def _tidy_rows(rows: list[str], comment: str, given: GivenElements, first_number: int) -> Iterator[str]:
    """Yield the atoms' lines with proper symbols. `first_number` is that of the first line in the file."""
    properties = _PROPERTIES.search(comment)
    starts_with_symbol = properties is None or properties[1].startswith("species:")
    for number, row in enumerate(rows, start=first_number):
        words = row.split(maxsplit=1)
        if len(words) < 2:
            raise InputError(f"line {number} should be an atom, but is {row.strip()[:60]!r}")
        if starts_with_symbol:
            name, rest = words
            element = given.of_type(int(name)) if name.isdigit() else symbol(name)
            yield f"{element} {rest}"
        else:
            yield row


def _tidy_comment(comment: str, rows: list[str]) -> str:
    """Return a frame's comment line as entries in ASE's spelling. Free text becomes the entry `comment`."""
    if "=" in comment:
        comment = _QUOTED_OR_KEY.sub(_in_ases_spelling, comment)
    elif comment:
        escaped = comment.replace("\\", "\\\\").replace('"', '\\"')
        comment = f'comment="{escaped}"'
    comment = _QUOTED_OR_NAME.sub(_kept_as_text, comment)
    if not _LATTICE.search(comment) and _CELL_IN_WORDS.search(comment):
        warn('a comment line speaks of a cell, but only Lattice="ax ay az bx by bz cx cy cz" is read as one')

    properties = _PROPERTIES.search(comment)
    if properties is None:
        return f"{_unnamed_columns(rows)} {comment}".strip()
    return comment[: properties.start(1)] + _tidy_properties(properties[1]) + comment[properties.end(1) :]


def _in_ases_spelling(found: re.Match[str]) -> str:
    """Return a match of `_QUOTED_OR_KEY`, respelled if it is a key that ASE knows."""
    key = found["key"] or ""
    return _KEYS.get(key.lower(), found[0])


def _kept_as_text(found: re.Match[str]) -> str:
    """Return a match of `_QUOTED_OR_NAME`. If ASE would turn the name 007 into 7, or F into False, it gets JSON."""
    if not found["key"]:
        return found[0]
    text = found["text"].strip('"')
    if str(key_val_str_to_dict(found[0])[found["key"]]) == text:
        return found[0]
    return f"{found['key']}='_JSON \"{text}\"'"


def _tidy_properties(properties: str) -> str:
    """Respell the value of `Properties`, which has a name, a type letter and a width for each column."""
    fields = properties.split(":")
    names = [_COLUMNS.get(name.lower(), name) for name in fields[0::3]]
    if "pos" not in names and "positions" not in names:
        raise InputError(f"its Properties={properties} has no column pos, for the positions")
    fields[0::3] = names
    fields[1::3] = [letter.upper() for letter in fields[1::3]]
    return ":".join(fields)


def _unnamed_columns(rows: list[str]) -> str:
    """Return a `Properties` entry that keeps, word for word, what follows the positions on every line."""
    count = len(rows[0].split()) if rows else 0
    if count <= _PLAIN_COLUMNS or any(len(row.split()) != count for row in rows):
        return ""
    extras = "".join(f":column_{number}:S:1" for number in range(_PLAIN_COLUMNS + 1, count + 1))
    return f"Properties=species:S:1:pos:R:3{extras}"
