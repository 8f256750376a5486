"""Energy, forces and stress for every frame of a file."""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

from ase import Atoms

from gpcalc.calculator import GPCalculator
from gpcalc.cli import options
from gpcalc.cli.comparison import Errors
from gpcalc.cli.labels import labelled, set_labels_aside
from gpcalc.cli.spool import Spool
from gpcalc.cli.structures import announce, read_frames
from gpcalc.cli.writing import Writer, format_with_results, frame_writer, write_extxyz
from gpcalc.errors import GPCalcError
from gpcalc.runtime.bars import progress_bar
from gpcalc.runtime.files import replacing
from gpcalc.runtime.signals import Interrupts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options of `gpcalc run`."""
    options.add_structure(parser, one_frame=False)
    options.add_output(parser, "extxyz, perhaps compressed, or .traj, .db or .json; - prints extxyz")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    """Write every frame with the model's results, and print their errors against the labels that the file has."""
    labelling = _Labelling(args)
    if str(args.output) == "-":
        labelling.run(partial(write_extxyz, sys.stdout))
        report = sys.stderr
    else:
        _write_to_file(args, labelling)
        report = sys.stdout
    for line in labelling.errors.lines():
        print(line, file=report)


class _Labelling:
    """The work on one file.

    Attributes:
        done: The number of frames that have been written.
        errors: Those of the model against the labels of these frames.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self.done = 0
        self.errors = Errors()

    def run(self, write: Writer) -> None:
        """Read the file, and pass each of its frames to `write` with the model's results."""
        calc = options.calculator(self._args)
        try:
            with Interrupts() as interrupts, tempfile.TemporaryFile(prefix="gpcalc-") as file:
                frames = Spool(self._unlabelled_frames(), file)
                first = next(iter(frames))
                announce(self._args, first, index=0, count=frames.count, is_cut_short=frames.error is not None)
                with progress_bar("Frames", "frame", total=frames.count, delay=2) as bar:
                    for atoms in frames:
                        frame = self._with_results(atoms, calc)
                        with interrupts.held():
                            write(frame)
                            self.done += 1
                        self.errors.add(frame)
                        bar.update()
        finally:
            calc.close()

    def _unlabelled_frames(self) -> Iterator[Atoms]:
        """Yield the file's frames with no calculator, and with the results that they came with under other names."""
        for atoms in read_frames(self._args):
            set_labels_aside(atoms)
            yield atoms

    def _with_results(self, atoms: Atoms, calc: GPCalculator) -> Atoms:
        """Return a copy of a frame with the model's results. An error names the frame."""
        atoms.calc = calc.start()
        options.warn_of_unread_state(self._args, atoms)
        try:
            return labelled(atoms)
        except GPCalcError as error:
            raise type(error)(f"frame {self.done} of {self._args.file}: {error}") from error


def _write_to_file(args: argparse.Namespace, labelling: _Labelling) -> None:
    """The output appears only when it is whole. If the work stops early, the frames so far get another name."""
    options.check_output(args)
    kind = format_with_results(args.output)
    with replacing(args.output) as partial_file:
        try:
            with frame_writer(partial_file, kind) as write:
                labelling.run(write)
        except (GPCalcError, KeyboardInterrupt, SystemExit):
            if labelling.done:
                kept = partial_file.replace(args.output.with_name(f"unfinished-{args.output.name}"))
                print(f"gpcalc: the frames so far are in {kept}", file=sys.stderr)
            raise
