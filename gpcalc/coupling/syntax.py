"""The lines and words of a LAMMPS input, by the rules of LAMMPS's own parser."""

import re
from collections.abc import Iterable, Iterator, Sequence

_QUOTED = r'""".*?"""' + r'|"[^"]*"' + r"|'[^']*'"
_BEFORE_COMMENT = re.compile(rf"(?:{_QUOTED}|[^#])*+", re.DOTALL)
_WORD = re.compile(rf"({_QUOTED})|(\S+)", re.DOTALL)
_NEEDS_NO_QUOTES = re.compile(r"""[^\s#$"']+""")

# Text that is pasted from a web page has curly quotes and invisible marks, which LAMMPS reads past too.
_PASTED = str.maketrans({"‘": "'", "’": "'", "“": '"', "”": '"', "\ufeff": " ", "\u200b": " ", "\u2060": ""})


def whole_lines(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """Join the lines that a final & or an open triple quote continues. Yield each with the number of its first line."""
    text = ""
    first = 1
    for number, line in enumerate(lines, start=1):
        text = (text + line).rstrip()
        if text.endswith("&"):
            text = text.removesuffix("&")
        elif text.count('"""') % 2:
            text += "\n"
        else:
            yield first, text
            text = ""
            first = number + 1
    if text:
        yield first, text


def without_comment(line: str) -> str:
    """Return what comes before the first # that is not in quotes."""
    found = _BEFORE_COMMENT.match(line.translate(_PASTED))
    assert found is not None  # the pattern also matches nothing
    return found[0]


def split(text: str) -> list[str]:
    """Return the words of a command that has no comment. Text in quotes is one word, and loses the quotes."""
    words = []
    for quoted, plain in _WORD.findall(text):
        marks = 3 if quoted.startswith('"""') else 1
        words.append(plain or quoted[marks:-marks])
    return words


def join(words: Sequence[str]) -> str:
    """Return a line that LAMMPS splits into exactly these words, and in which it substitutes no variable."""
    return " ".join(map(_quoted, words))


def _quoted(word: str) -> str:
    if _NEEDS_NO_QUOTES.fullmatch(word):
        return word
    for mark in ('"', "'"):
        if mark not in word:
            return mark + word + mark
    return f'"""{word}"""'
