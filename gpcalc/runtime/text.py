"""Read a text file, whatever its compression, encoding and line ends."""

import codecs
import contextlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import charset_normalizer
from xopen import xopen

# Latin-1 can decode any bytes, so one of these always fits. In all of them, numbers and symbols read the same.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
_SAMPLE_BYTES = 1 << 20  # the encoding is told from this much, since a trajectory may not fit in memory


@contextlib.contextmanager
def _decompressed(path: Path) -> Iterator[BinaryIO]:
    """Open a file's bytes, undoing the compression that its content shows."""
    # xopen would trust a name such as a.xyz.gz over the content. A file that is opened by its descriptor has no name.
    with (
        path.open("rb") as named,
        open(named.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as file,
    ):
        yield file


def _encoding_of(path: Path) -> str:
    """Return Python's name for the encoding of a file."""
    with _decompressed(path) as file:
        sample = file.read(_SAMPLE_BYTES) + file.readline(_SAMPLE_BYTES)
    # The sample must end between two characters: at the end of a line for UTF-8, and at an even length for UTF-16.
    if len(sample) % 2:
        sample += b"\0"
    # A table of numbers resembles no language, and scoring it as prose takes valid UTF-8 for Windows-1252. With chunks
    # of no length nothing is scored, and an encoding is judged only by whether it can decode the sample.
    matches = charset_normalizer.from_bytes(
        sample, cp_isolation=_ENCODINGS, steps=1, chunk_size=0, preemptive_behaviour=False
    )
    return matches[0].encoding


@contextlib.contextmanager
def _decoded(path: Path) -> Iterator[io.TextIOWrapper]:
    """Open a file as text. A byte that does not fit its encoding becomes U+FFFD, which is no number and no symbol."""
    encoding = _encoding_of(path)
    with _decompressed(path) as file, io.TextIOWrapper(file, encoding, errors="replace") as text:
        yield text


def _without_mark(start: str, encoding: str) -> str:
    """Drop UTF-8's byte-order mark from the start of a text. UTF-16's decoder drops its own."""
    return start.removeprefix(codecs.BOM_UTF8.decode(encoding, errors="ignore"))


def read_start(path: Path, characters: int) -> str:
    """Return the first characters of a file. The file may be binary, and need not have any line ends."""
    with _decoded(path) as text:
        return _without_mark(text.read(characters), text.encoding)


def read_lines(path: Path) -> Iterator[str]:
    """Yield the lines of a file, with every kind of line end turned into a newline."""
    with _decoded(path) as text:
        yield _without_mark(text.readline(), text.encoding)
        yield from text
