"""The bytes of an ASE trajectory, for taking back the frames that were written after a checkpoint.

ASE's only public way to drop frames is to copy all the others to a new file, which is too slow and too large for a
long run. The documentation of `ase.io.ulm` gives the layout. Numbers are little-endian 64-bit integers.

    byte 0    "- of Ulm"
    byte 8    "ASE-Trajectory  "
    byte 24   the version of the format
    byte 32   the number of frames
    byte 40   the position of the index, with which the head ends
    ...       the index: for each frame, the position of its record
    ...       for each frame: its arrays, and then its record, which is a length and that many bytes of JSON

The index has room for 1 frame at first. When it is full, ASE appends one that is 42 times as large, and leaves the old
one where it is. Appending a frame therefore changes only the head and the unused part of the index. An earlier head,
together with the file's size at that time, brings back the earlier trajectory.
"""

import json
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

from ase.io import ulm

from gpcalc.errors import InputError

HEAD_BYTES = 48

_VERSION = 3
_INDEX_GROWTH = 42
_NUMBER = struct.Struct("<q")
_FRAMES_AT = 32
_INDEX_AT = 40


class Index(NamedTuple):
    """Where the index of frames lies in a trajectory, in bytes from the start of the file."""

    start: int
    used_end: int  # entries for later frames will follow here
    end: int

    @classmethod
    def of(cls, head: bytes) -> "Index":
        """Return the index that a head points to."""
        (frames,) = _NUMBER.unpack_from(head, _FRAMES_AT)
        (start,) = _NUMBER.unpack_from(head, _INDEX_AT)
        room = 1
        while room < frames:
            room *= _INDEX_GROWTH
        return cls(start, used_end=start + _NUMBER.size * frames, end=start + _NUMBER.size * room)


def read_head(path: Path) -> bytes:
    """Return the head of a trajectory that ASE has just written to.

    Raises:
        InputError: This release of ASE writes another version of the format.
    """
    if ulm.VERSION != _VERSION:
        raise InputError(
            f"this release of ASE writes trajectories in version {ulm.VERSION} of its format, and gpcalc can resume "
            f"only version {_VERSION}: upgrade gpcalc, or set the frame interval to 0"
        )
    with path.open("rb") as file:
        return file.read(HEAD_BYTES)


def restore_head(path: Path, head: bytes) -> None:
    """Make a trajectory forget the frames that came after it had this head. If none did, it is not written to."""
    with path.open("r+b") as file:
        if file.read(HEAD_BYTES) != head:
            file.seek(0)
            file.write(head)


def has_whole_frames(file: BinaryIO, head: bytes, size: int) -> bool:
    """Whether every frame that a head counts has a record with positions, within the first `size` bytes."""
    index = Index.of(head)
    file.seek(index.start)
    try:
        for (position,) in _NUMBER.iter_unpack(file.read(index.used_end - index.start)):
            file.seek(position)
            (length,) = _NUMBER.unpack(file.read(_NUMBER.size))
            if not 0 < length <= size - file.tell():
                return False
            if "positions." not in json.loads(file.read(length)):
                return False
    except (OSError, TypeError, ValueError, struct.error):
        return False
    return True
