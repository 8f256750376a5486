"""Take the frames of several files through `gpcalc.evaluate` or `gpcalc.relax`, and write what comes of them."""

import argparse
import contextlib
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ase import Atoms

from gpcalc.calculator import GPCalculator
from gpcalc.cli import options, table
from gpcalc.cli.journal import Journal
from gpcalc.cli.labels import set_labels_aside, with_results
from gpcalc.cli.spool import Item, Spool
from gpcalc.cli.structures import find_frame, read_frames
from gpcalc.cli.writing import Writer, format_with_results, frame_writer, write_extxyz
from gpcalc.errors import GPCalcError, InputError
from gpcalc.runtime.bars import progress_bar
from gpcalc.runtime.files import alone, replacing
from gpcalc.runtime.signals import Interrupts

_DECIDE_RESULTS = ("model_sha256", "head", "dispersion", "dtype")


class Job(NamedTuple):
    """What differs between the commands."""

    command: str
    choices: dict[str, Any]  # that decide the results, beside the calculator's
    is_every_frame: bool  # of each file; otherwise one is taken
    compute: Callable[[GPCalculator, Iterable[Atoms]], Iterator[Atoms]]
    on_frame: Callable[[Atoms], None]  # gets each frame that has results, as it was written


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options that both commands have."""
    table.add_arguments(parser)
    meaning = "refuse to start afresh if what a killed job has left does not fit; if it fits, it is used in any case"
    parser.add_argument("--resume", action="store_true", help=meaning)


class Batch:
    """One run of a command.

    Attributes:
        written: The number of frames in the output.
    """

    def __init__(self, args: argparse.Namespace, job: Job) -> None:
        self.written = 0
        self._args = args
        self._job = job
        self._failures = 0
        self._first_failure = ""
        self._is_cut_short = False  # whether the only input could not be read to its end
        self._journal: Journal | None = None
        self._output: Path = args.output

    def run(self) -> None:
        """Write the output and the table. `raise_any_failure` then tells of frames that have no results."""
        args = self._args
        table.check(args)
        if str(args.output) == "-":
            self._work(partial(write_extxyz, sys.stdout), journal_path=None)
            return
        options.check_output(args)
        kind = format_with_results(args.output)
        unfinished = args.output.with_name(f"unfinished-{args.output.name}")
        journal_path = args.output.with_name(f"{args.output.name}.journal")
        partial_file = args.output.with_name(f".working-{args.output.name}")
        with alone(args.output, "writing"):
            was_begun = journal_path.exists()
            try:
                with frame_writer(partial_file, kind) as write:
                    self._work(write, journal_path)
                # An output that lacks something replaces none that is there.
                if self._is_cut_short or (self._failures and args.output.exists()):
                    self._output = unfinished
                elif was_begun:
                    unfinished.unlink(missing_ok=True)
                if self.written:
                    _move(partial_file, self._output)
                journal_path.unlink(missing_ok=True)
            except (GPCalcError, KeyboardInterrupt, SystemExit):
                if self.written and partial_file.exists():
                    _move(partial_file, unfinished)
                    print(f"gpcalc: the frames so far are in {unfinished}; the same command goes on", file=sys.stderr)
                raise
            finally:
                partial_file.unlink(missing_ok=True)

    def raise_any_failure(self) -> None:
        """Name the first frame that has failed or could not be read, if there is one."""
        if not self._failures:
            return
        others = f"{self._failures - 1:,} more failed too. " if self._failures > 1 else ""
        kept = ""
        if self.written and str(self._output) != "-":
            kept = f"The {self.written:,} that were read are in {self._output}, each with its results or its error."
        raise GPCalcError(f"{self._first_failure}\n{others}{kept}")

    def _work(self, write: Writer, journal_path: Path | None) -> None:
        args = self._args
        with contextlib.ExitStack() as stack:
            calc = stack.enter_context(contextlib.closing(options.calculator(args)))
            interrupts = stack.enter_context(Interrupts())
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="gpcalc-"))
            spool = Spool(args, self._read, self._job.is_every_frame, Path(folder, "frames"))
            if spool.errors and not spool.count:
                raise InputError(spool.errors[0][1])
            if journal_path is not None:
                self._open_journal(journal_path, calc, spool)
            rows = stack.enter_context(table.writing(args, calc))
            known = 0 if self._journal is None else self._journal.count
            bar = stack.enter_context(progress_bar("Frames", "frame", total=spool.count, initial=known, delay=2))

            parameters = calc.todict()
            for item, done in zip(spool, self._finished_frames(calc, spool), strict=True):
                frame = done if done.calc is None else with_results(done, done.calc.results, parameters)
                is_new = self.written >= known
                with interrupts.held():
                    if is_new and self._journal is not None:
                        self._journal.add(item.checksum, done)
                    write(frame)
                    self.written += 1
                self._take_note(item, frame, rows)
                if is_new:
                    bar.update()
            for source, error in spool.errors:
                rows.add_unreadable(source, error)
                self._fail(error)
            self._is_cut_short = bool(spool.errors) and len(args.file) == 1

    def _read(self, args: argparse.Namespace) -> Iterator[tuple[int, Atoms]]:
        """Yield a file's frames, with other names for whatever the output will have of its own."""
        is_one_of_several = len(self._args.file) > 1
        own_names = ["error"]
        if self._job.command == "relax":
            own_names += ["converged", "steps"]
        if is_one_of_several:
            own_names.append("source")
        for place, atoms in _wanted_frames(args, self._job.is_every_frame):
            set_labels_aside(atoms, also=own_names)
            if is_one_of_several:
                atoms.info["source"] = str(args.file)
            yield place, atoms

    def _open_journal(self, path: Path, calc: GPCalculator, spool: Spool) -> None:
        identity = {"command": self._job.command, **self._job.choices}
        identity |= {name: calc.parameters[name] for name in _DECIDE_RESULTS}
        self._journal = Journal(path, identity, (item.checksum for item in spool), must_fit=self._args.resume)
        if self._journal.count:
            print(f"Going on after the {self._journal.count:,} frames that {path} holds", file=sys.stderr)

    def _finished_frames(self, calc: GPCalculator, spool: Spool) -> Iterator[Atoms]:
        inputs = (item.atoms for item in spool)
        if self._journal is not None:
            yield from self._journal.replay(inputs)

        def checked() -> Iterator[Atoms]:
            for atoms in inputs:
                options.warn_of_unread_state(self._args, atoms, calc)
                yield atoms

        yield from self._job.compute(calc, checked())

    def _take_note(self, item: Item, frame: Atoms, rows: table.Table) -> None:
        rows.add(item.source, item.place, frame, is_relaxed=self._job.command == "relax")
        if frame.calc is None:
            self._fail(f"frame {item.place} of {item.source}: {frame.info['error']}")
        else:
            self._job.on_frame(frame)

    def _fail(self, cause: str) -> None:
        self._failures += 1
        self._first_failure = self._first_failure or " ".join(cause.splitlines())


def _wanted_frames(args: argparse.Namespace, is_every_frame: bool) -> Iterable[tuple[int, Atoms]]:
    if is_every_frame:
        return enumerate(read_frames(args))
    found = find_frame(args)
    return [(found.place, found.atoms)]


def _move(source: Path, target: Path) -> None:
    """Give a whole file its name, once it is on the disk."""
    with replacing(target) as partial_file:
        source.replace(partial_file)
