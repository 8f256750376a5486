"""Energy, forces and stress for every frame of a file."""

import argparse
import sys
from functools import partial

from gpcalc.cli import options
from gpcalc.cli.labels import Errors, labelled, set_labels_aside
from gpcalc.cli.structures import announce_frames, read_frames
from gpcalc.cli.writing import Writer, format_with_results, frame_writer, write_extxyz
from gpcalc.errors import GPCalcError
from gpcalc.progress import meter
from gpcalc.runtime.files import replacing
from gpcalc.runtime.signals import Interrupts


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_structure(parser, one_frame=False)
    options.add_output(parser, "extxyz, perhaps compressed, or .traj, .db or .json; - prints extxyz")
    options.add_calculator(parser)


def execute(args: argparse.Namespace) -> None:
    labelling = _Labelling(args)
    if str(args.output) == "-":
        labelling.run(partial(write_extxyz, sys.stdout))
    else:
        _write_to_file(args, labelling)
    for line in labelling.errors.lines():
        print(line, file=sys.stderr if str(args.output) == "-" else sys.stdout)


class _Labelling:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self.done, self.errors = args, 0, Errors()

    def run(self, write: Writer) -> None:
        args, calc = self._args, options.calculator(self._args)
        try:
            with Interrupts() as interrupts, meter("Frames", "frame", total=announce_frames(args), delay=2) as bar:
                for atoms in read_frames(args):
                    set_labels_aside(atoms)
                    atoms.calc = calc.start()
                    options.warn_of_unread_state(args, atoms)
                    try:
                        frame = labelled(atoms)
                    except GPCalcError as error:
                        raise type(error)(f"frame {self.done} of {args.file}: {error}") from error
                    with interrupts.held():
                        write(frame)
                        self.done += 1
                    self.errors.add(frame)
                    bar.update()
        finally:
            calc.close()


def _write_to_file(args: argparse.Namespace, labelling: _Labelling) -> None:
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
