"""The results that a command has got so far, kept so that it can go on after a kill.

A journal is JSON, one object on each line. The first names the format and all that decides the results. Each of the
others is one frame, in order: a checksum of its input, and then its error, or its results and what a relaxation has
changed. Arrays are written as `ase.io.jsonio` writes them, with all their digits.
"""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import jsonio

from gpcalc.errors import InputError, warn
from gpcalc.runs.system import encode_extras

FORMAT = {"format": "gpcalc journal", "version": 1}
_OWN_INFO = ("error", "converged", "steps")


def checksum_of(atoms: Atoms) -> str:
    """Sum up all of a frame that its results may depend on."""
    checksum = hashlib.sha256(encode_extras(atoms).encode())
    for array in (atoms.numbers.astype("<i8"), atoms.positions, atoms.cell.array, atoms.pbc):
        checksum.update(array.tobytes())
    return checksum.hexdigest()[:16]


class Journal:
    """Making it keeps what an earlier job has left, as far as that fits this one.

    Args:
        path: The file, which need not exist.
        identity: What decides the results, as data that JSON holds. It has a `command`.
        checksums: Those of this job's frames.
        must_fit: Whether a journal that does not fit is an error. If not, its frames are computed again.

    Attributes:
        count: The frames that it holds.
    """

    def __init__(self, path: Path, identity: dict[str, Any], checksums: Iterable[str], must_fit: bool) -> None:
        self.path = path
        self.count = 0
        self._header = FORMAT | identity
        self._has_moved = identity["command"] == "relax"
        self._size = 0  # of the lines that are kept
        if path.exists():
            misfit = self._find_what_fits(checksums)
            if misfit and must_fit:
                raise InputError(f"{path} {misfit}: leave out --resume to compute those frames again")
            if misfit:
                warn(f"{path} {misfit}, so those frames are computed again")

    def _find_what_fits(self, checksums: Iterable[str]) -> str | None:
        """Set the count and the size. Say why further frames do not fit, unless a kill has only cut off a line."""
        with self.path.open("rb") as file:
            first_line = file.readline()
            header = _whole_line(first_line)
            if header is None and not first_line.endswith(b"\n"):
                return None
            if header is None or header.get("format") != FORMAT["format"]:
                raise InputError(f"{self.path} is not a journal of gpcalc's: move it, or choose another output")
            if header.get("version") != FORMAT["version"]:
                raise InputError(f"{self.path} is version {header.get('version')} of its format: upgrade gpcalc")
            changed = [name for name, value in self._header.items() if header.get(name) != value]
            if changed:
                return f"is from a job that differs in its {changed[0].replace('_', ' ')}"
            self._size = len(first_line)
            for line, checksum in zip(file, checksums, strict=False):
                entry = _whole_line(line)
                if entry is None:
                    break
                if entry.get("input") != checksum:
                    return f"is from a job whose frames differ after the first {self.count:,}"
                self.count += 1
                self._size += len(line)
        return None

    def replay(self, frames: Iterator[Atoms]) -> Iterator[Atoms]:
        """Take as many of the frames as it holds, and yield them as they were when they were added."""
        if not self.count:
            return
        with self.path.open(encoding="utf-8") as file:
            for line in itertools.islice(file, 1, 1 + self.count):
                entry = jsonio.decode(line, always_array=False)
                frame = next(frames)
                frame.info |= entry["info"]
                if "positions" in entry:
                    frame.positions = entry["positions"]
                    frame.cell = entry["cell"]
                if "results" in entry:
                    frame.calc = SinglePointCalculator(frame)
                    frame.calc.results = entry["results"]
                yield frame

    def add(self, checksum: str, frame: Atoms) -> None:
        """Append a finished frame. Until the first, an earlier job's journal stays as it was."""
        own_info = _OWN_INFO if self._has_moved else _OWN_INFO[:1]
        entry = {"input": checksum, "info": {name: frame.info[name] for name in own_info if name in frame.info}}
        if frame.calc is not None:
            entry["results"] = frame.calc.results
            if self._has_moved:
                entry |= {"positions": frame.positions, "cell": frame.cell.array}
        text = jsonio.encode(entry) + "\n"
        if self._size == 0:
            text = json.dumps(self._header) + "\n" + text
        with self.path.open("ab") as file:
            if file.tell() > self._size:
                os.ftruncate(file.fileno(), self._size)
            self._size += file.write(text.encode())
        self.count += 1


def _whole_line(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except ValueError:
        return None
    return entry if line.endswith(b"\n") and isinstance(entry, dict) else None
