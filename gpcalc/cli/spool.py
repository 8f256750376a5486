"""Read and count the frames of several files before working on them, without holding them in memory."""

import argparse
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ase import Atoms

from gpcalc.cli.journal import checksum_of
from gpcalc.cli.structures import announce, of_file
from gpcalc.errors import InputError
from gpcalc.runtime.bars import progress_bar

_MOST_ANNOUNCED = 10  # files


class Item(NamedTuple):
    """A frame, and where it is from."""

    source: Path
    place: int  # in that file
    atoms: Atoms
    checksum: str


Reader = Callable[[argparse.Namespace], Iterable[tuple[int, Atoms]]]  # one file's wanted frames, with their places


class Spool:
    """Frames that have been parsed, and wait in a file for their turn. It may be iterated over several times at once.

    Args:
        args: The command's options, whose `file` is a list.
        read: Is called for each file.
        is_every_frame: Whether that gives all of a file's frames.
        path: A file in a temporary folder that only the user can write to.

    Attributes:
        count: The number of frames that could be read.
        errors: Each file that could not be read to its end, and why. Its earlier frames count.
    """

    def __init__(self, args: argparse.Namespace, read: Reader, is_every_frame: bool, path: Path) -> None:
        self.count = 0
        self.errors: list[tuple[Path, str]] = []
        self._path = path
        for source in args.file:
            source.stat()  # a mistyped name is refused before any work
        with path.open("wb") as file, progress_bar("Reading", "frame", delay=5) as bar:
            for number, source in enumerate(args.file):
                first = None
                count_before = self.count
                errors_before = len(self.errors)
                try:
                    for place, atoms in read(of_file(args, source)):
                        first = first or (place, atoms)
                        pickle.dump(Item(source, place, atoms, checksum_of(atoms)), file, pickle.HIGHEST_PROTOCOL)
                        self.count += 1
                        bar.update()
                except InputError as error:
                    self.errors.append((source, str(error)))
                if first is not None and number < _MOST_ANNOUNCED:
                    place, atoms = first
                    count = self.count - count_before if is_every_frame else None
                    announce(source, atoms, index=place, count=count, is_cut_short=len(self.errors) > errors_before)
        if len(args.file) > _MOST_ANNOUNCED:
            print(f"Read {self.count:,} frames from {len(args.file):,} files in all", file=sys.stderr)

    def __iter__(self) -> Iterator[Item]:
        with self._path.open("rb") as file:
            for _ in range(self.count):
                yield pickle.load(file)
