"""One job's hold on a run directory, which keeps the checkpoint, the trajectory and the log consistent.

The rule is that the outputs are never behind the checkpoint. After a kill they may be ahead of it, and the next job
cuts them back.
"""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError
from gpcalc.runs import damage, log, outputs, system
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint, digest_of_checkpoint


class RunDirectory:
    """The files of one integrator's run.

    Making it changes none of them. The arguments mean what those of `CheckpointedRun` do.

    Attributes:
        folder: Where the files are.
        intervals: The steps between frames, and between rows of the log.
        marks: How far the outputs have got.
        resumed_header: The header of the checkpoint whose state the integrator was given, or None for a new run.
    """

    def __init__(
        self,
        dynamics: MolecularDynamics,
        folder: Path,
        *,
        resume: bool,
        overwrite: bool,
        frame_interval: int,
        log_interval: int,
    ) -> None:
        if resume and overwrite:
            raise InputError("a run cannot be both resumed and overwritten")
        self.folder = folder
        self.intervals = (frame_interval, log_interval)
        self.marks = dict(outputs.NO_MARKS)
        self.resumed_header: dict[str, Any] | None = None
        self._dynamics = dynamics
        self._checksums: damage.Checksums = {}
        self._may_replace_files = overwrite
        self._earlier_seconds = 0.0  # of wall time, before the directory was last taken hold of
        self._held_since = 0.0

        folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(folder / ".lock", timeout=0)
        with self._locked():
            self._last_seen = digest_of_checkpoint(folder)
            stored = Checkpoint.load(folder) if resume else None
            if stored is not None:
                self._take_up(stored)
            self._refuse_another_run()

    def _take_up(self, stored: Checkpoint) -> None:
        """Check the outputs against a checkpoint, and give its state to the integrator."""
        checksums = stored.header.get("checksums", {})
        self.marks = damage.checked_marks(self.folder, stored.header["marks"], checksums)
        stored.restore(self._dynamics)
        self.resumed_header = stored.header
        self._earlier_seconds = stored.header.get("wall_seconds", 0.0)
        self._checksums = {name: checksum for name, checksum in checksums.items() if self.marks[name]}
        self._may_replace_files = True

    def _refuse_another_run(self) -> None:
        """Refuse a directory with the files of a run that this job neither continues nor was told to replace."""
        if self._may_replace_files:
            return
        for name in (CHECKPOINT, *outputs.OUTPUTS):
            if (self.folder / name).exists():
                remedy = "resume or overwrite it" if name == CHECKPOINT else "overwrite it"
                raise InputError(f"{self.folder} already holds a run's {name}: {remedy}, or choose another directory")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep other processes out of the directory, or fail at once if one is in it."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock)
            except filelock.Timeout:
                raise InputError(f"another process is running in {self.folder}") from None
            except NotImplementedError:
                pass  # some cluster file systems have no locks
            yield

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """Hold the directory. `record`, `save` and `settle_at` may be called only inside this block.

        Raises:
            InputError: Another job is in the directory, or has written to it since this one last did.
        """
        with self._locked():
            if digest_of_checkpoint(self.folder) != self._last_seen:
                raise InputError(f"another job has written to {self.folder} since this one read it: start it again")
            self._refuse_another_run()
            self._held_since = time.monotonic()
            try:
                yield
            finally:
                self._earlier_seconds = self._wall_seconds()

    def _wall_seconds(self) -> float:
        """Return the time that all jobs have spent on the run, without that of the work which a kill has undone."""
        return self._earlier_seconds + time.monotonic() - self._held_since

    def record(self) -> None:
        """Append the frame and the row that are due at the integrator's step, unless that step is recorded already."""
        step = self._dynamics.nsteps
        if step <= self.marks["step"]:
            return
        frame_interval, log_interval = self.intervals
        marks = self.marks | {"step": step}  # they count only once both outputs have the step
        if frame_interval and step % frame_interval == 0:
            outputs.check_size(self.folder, self.marks, outputs.TRAJECTORY)
            marks |= outputs.write_frame(self.folder, self._dynamics)
        if log_interval and step % log_interval == 0:
            outputs.check_size(self.folder, self.marks, outputs.LOG)
            marks |= outputs.write_row(self.folder, log.row_of(self._dynamics, self._wall_seconds()))
        self.marks = marks

    def save(self, state: Checkpoint) -> None:
        """Make a state the directory's checkpoint, once the outputs that it refers to are on the disk."""
        outputs.flush_outputs(self.folder)
        self._checksums = damage.extended(self.folder, state.header["marks"], self._checksums)
        atoms = self._dynamics.atoms
        additions = {
            "checksums": self._checksums,
            "wall_seconds": self._wall_seconds(),
            "atoms": system.encode_extras(atoms),
            "model": system.model_of(getattr(atoms.calc, "parameters", None) or {}),
        }
        state.save(self.folder, additions)
        self._may_replace_files = True
        self._last_seen = digest_of_checkpoint(self.folder)

    def settle_at(self, state: Checkpoint) -> None:
        """Save a state, and then remove from the outputs whatever came after it.

        In that order, a kill in between leaves no output behind the checkpoint, and none without one.
        """
        self.marks = dict(state.header["marks"])
        self.save(state)
        outputs.cut_back(self.folder, self.marks)
