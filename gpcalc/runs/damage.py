"""Notice that a trajectory or log is no longer what the run wrote, before anything is appended to it.

An ASE trajectory only grows, but for its head and its index of frames, which have a checksum of their own.
"""

import json
import re
import struct
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gpcalc.errors import InputError, warn
from gpcalc.runs.outputs import COLUMNS, LOG, TRAJECTORY

Marks = dict[str, Any]
Checksums = dict[str, Any]  # by file: the bytes covered, their CRC-32, and the ranges that it leaves out

_INDEX_GROWTH = 42  # a full index is replaced by one with this many times the places
_CHUNK = 1 << 22
_ROW = re.compile(rb"\d+(,(|-?(\d[\d.]*(e[-+]\d+)?|inf|nan))){8}\r?\n")


class _Index(NamedTuple):
    start: int
    used_end: int
    end: int

    @classmethod
    def of(cls, marks: Marks) -> "_Index":
        frames, start = struct.unpack("<2q", bytes.fromhex(marks["head"])[32:48])
        places = 1
        while places < frames:
            places *= _INDEX_GROWTH
        return cls(start, start + 8 * frames, start + 8 * places)


def _crc(file: BinaryIO, start: int, stop: int, skipped: list[list[int]], value: int = 0) -> int:
    for gap_start, gap_stop in [*sorted(skipped), [stop, stop]]:
        file.seek(start)
        for offset in range(start, min(gap_start, stop), _CHUNK):
            value = zlib.crc32(file.read(min(_CHUNK, gap_start - offset, stop - offset)), value)
        start = max(start, gap_stop)
    return value


def extended(folder: Path, marks: Marks, earlier: Checksums) -> Checksums:
    """Checksums of the outputs up to `marks`. Only what `earlier` ones do not cover is read."""
    checksums = {}
    for name in (TRAJECTORY, LOG):
        if not (marks[name] and (folder / name).exists()):
            continue
        entry = checksums[name] = {"bytes": 0, "crc": 0, "skipped": []} | earlier.get(name, {})
        with (folder / name).open("rb") as file:
            if name == TRAJECTORY:
                index = _Index.of(marks)
                changing = [[0, len(marks["head"]) // 2], [index.start, index.end]]
                entry["skipped"] = entry["skipped"] + [gap for gap in changing if gap not in entry["skipped"]]
                entry["index_crc"] = _crc(file, index.start, index.used_end, [])
            entry["crc"] = _crc(file, entry["bytes"], marks[name], entry["skipped"], entry["crc"])
            entry["bytes"] = marks[name]
    return checksums


def checked_marks(folder: Path, marks: Marks, checksums: Checksums) -> Marks:
    """The marks to go on from. An output that the user has set aside as damaged starts anew."""
    for name in (TRAJECTORY, LOG):
        path, aside = folder / name, folder / f"{name}.damaged"
        if not marks[name]:
            continue
        if not path.exists() and aside.exists():
            warn(f"{name} was set aside as {aside}, so a new one begins after step {marks['step']}")
            marks = marks | {name: 0}
            continue
        if not path.exists() or path.stat().st_size < marks[name]:
            fault = "is missing or shorter than at the checkpoint"
        elif not _is_intact(path, marks, checksums.get(name)):
            fault = "is damaged, or has been changed since the checkpoint"
        else:
            continue
        raise InputError(f"{path} {fault}: put a good copy back, or to go on without it, leave only a {aside.name}")
    return marks


def _is_intact(path: Path, marks: Marks, stored: dict[str, Any] | None) -> bool:
    if stored is not None:
        from_the_start = {path.name: {"skipped": stored["skipped"]}}
        others_left_out = marks | {name: 0 for name in (TRAJECTORY, LOG) if name != path.name}
        return bool(extended(path.parent, others_left_out, from_the_start)[path.name] == stored)
    with path.open("rb") as file:  # checksums are optional in the format; without them only the form can be checked
        return _has_whole_rows(file, marks[LOG]) if path.name == LOG else _has_whole_frames(file, marks)


def _has_whole_rows(file: BinaryIO, size: int) -> bool:
    if file.readline().rstrip() != COLUMNS.encode():
        return False
    while file.tell() < size:
        if not _ROW.fullmatch(file.readline(size - file.tell())):
            return False
    return True


def _has_whole_frames(file: BinaryIO, marks: Marks) -> bool:
    """Each place in the index holds a length, and then that much JSON."""
    index = _Index.of(marks)
    file.seek(index.start)
    try:
        for (place,) in struct.iter_unpack("<q", file.read(index.used_end - index.start)):
            file.seek(place)
            (length,) = struct.unpack("<q", file.read(8))
            if not 0 < length <= marks[TRAJECTORY] - file.tell() or "positions." not in json.loads(file.read(length)):
                return False
    except (OSError, TypeError, ValueError, struct.error):
        return False
    return True
