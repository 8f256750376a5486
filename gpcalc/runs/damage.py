"""Notice that a trajectory or log is no longer what the run wrote, before anything is appended to it.

Every checkpoint stores a checksum for each output, as a dictionary:

    "bytes"      how much of the file is covered
    "crc"        the CRC-32 of those bytes, less the skipped ones
    "skipped"    ranges [start, stop] of bytes that appending may change: a trajectory's head and its indices
    "index_crc"  for a trajectory, the CRC-32 of the used part of its current index

A CRC can be continued from its earlier value, so each checkpoint reads only what was appended since the last one.
"""

import re
import zlib
from pathlib import Path
from typing import Any, BinaryIO

from gpcalc.errors import InputError, warn
from gpcalc.runs.ase_private import trajectory
from gpcalc.runs.log import FIRST_COLUMNS
from gpcalc.runs.outputs import LOG, OUTPUTS, TRAJECTORY, Marks

Checksum = dict[str, Any]
Checksums = dict[str, Checksum]  # by the name of the output

_CHUNK_BYTES = 1 << 22  # read at a time
# A row of a log that has no checksum, as only version 1 can: the step, and eight cells, each empty or a number.
_ROW = re.compile(rb"\d+(,(|-?(\d[\d.]*(e[-+]\d+)?|inf|nan))){8}\r?\n")


def extended(folder: Path, marks: Marks, earlier: Checksums) -> Checksums:
    """Return checksums of the outputs up to the marks. Only what the earlier ones do not cover is read."""
    checksums = {}
    for name in OUTPUTS:
        if marks[name] and (folder / name).exists():
            checksums[name] = _checksum(folder / name, marks, earlier.get(name, {}))
    return checksums


def _checksum(path: Path, marks: Marks, earlier: Checksum) -> Checksum:
    """Continue the checksum of one output up to its mark. Whatever `earlier` lacks starts from nothing."""
    checksum: Checksum = {"bytes": 0, "crc": 0, "skipped": []} | earlier
    size = marks[path.name]
    with path.open("rb") as file:
        if path.name == TRAJECTORY:
            index = trajectory.Index.of(bytes.fromhex(marks["head"]))
            changing = [[0, trajectory.HEAD_BYTES], [index.start, index.end]]
            checksum["skipped"] = checksum["skipped"] + [gap for gap in changing if gap not in checksum["skipped"]]
            checksum["index_crc"] = _continue_crc(0, file, index.start, index.used_end)
        for start, stop in _ranges_between(checksum["skipped"], start=checksum["bytes"], stop=size):
            checksum["crc"] = _continue_crc(checksum["crc"], file, start, stop)
    checksum["bytes"] = size
    return checksum


def _ranges_between(gaps: list[list[int]], start: int, stop: int) -> list[tuple[int, int]]:
    """Return the parts of the range from `start` to `stop` that lie in none of the gaps."""
    ranges = []
    for gap_start, gap_stop in sorted(gaps):
        ranges.append((start, min(gap_start, stop)))
        start = max(start, gap_stop)
    ranges.append((start, stop))
    return [(first, end) for first, end in ranges if first < end]


def _continue_crc(crc: int, file: BinaryIO, start: int, stop: int) -> int:
    """Return what a CRC-32 becomes when the file's bytes from `start` to `stop` are added to it."""
    file.seek(start)
    for offset in range(start, stop, _CHUNK_BYTES):
        chunk = file.read(min(_CHUNK_BYTES, stop - offset))
        crc = zlib.crc32(chunk, crc)
    return crc


def checked_marks(folder: Path, marks: Marks, checksums: Checksums) -> Marks:
    """Check the outputs against a checkpoint's marks and checksums, and return the marks to go on from.

    An output that the user has set aside, by adding .damaged to its name, starts anew.

    Raises:
        InputError: An output is missing, too short or changed.
    """
    for name in OUTPUTS:
        if not marks[name]:
            continue
        path = folder / name
        aside = folder / f"{name}.damaged"
        remedy = f"put a good copy back, or to go on without it, leave only a {aside.name}"
        if not path.exists() and aside.exists():
            warn(f"{name} was set aside as {aside}, so a new one begins after step {marks['step']}")
            marks = marks | {name: 0}
        elif not path.exists() or path.stat().st_size < marks[name]:
            raise InputError(f"{path} is missing or shorter than at the checkpoint: {remedy}")
        elif not _is_intact(path, marks, checksums.get(name)):
            raise InputError(f"{path} is damaged, or has been changed since the checkpoint: {remedy}")
    return marks


def _is_intact(path: Path, marks: Marks, stored: Checksum | None) -> bool:
    """Whether an output is unchanged up to its mark. A checkpoint may lack checksums; then only the form is checked."""
    if stored is not None:
        from_the_start = {"skipped": stored["skipped"]}
        return _checksum(path, marks, from_the_start) == stored
    with path.open("rb") as file:
        if path.name == LOG:
            return _has_whole_rows(file, marks[LOG])
        return trajectory.has_whole_frames(file, bytes.fromhex(marks["head"]), marks[TRAJECTORY])


def _has_whole_rows(file: BinaryIO, size: int) -> bool:
    """Whether the first `size` bytes of a log are its title line and whole rows of numbers."""
    if file.readline().rstrip() != ",".join(FIRST_COLUMNS).encode():
        return False
    while file.tell() < size:
        if not _ROW.fullmatch(file.readline(size - file.tell())):
            return False
    return True
