"""Run an ASE integrator so that it can go on after a kill at any moment."""

import contextlib
import json
import numbers
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError, warn
from gpcalc.runs import damage, outputs, physics
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint, digest_of_checkpoint
from gpcalc.runs.integrators import integrator_name
from gpcalc.runtime.signals import Interrupts, Terminated


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number of steps, 0 or more, but is {value!r}")


class CheckpointedRun:
    """Dynamics with a directory that holds its checkpoint, trajectory and log.

    Make the atoms and the integrator in the same way on every start. With `resume`, they then take the stored state.

    Args:
        dynamics: One of the ASE integrators that docs/command-line.md lists.
        directory: It is made if need be.
        resume: Go on from the directory's checkpoint, if it has one.
        overwrite: Replace a run that is already there.
        frame_interval: Steps between frames of trajectory.traj; 0 for none.
        log_interval: Steps between rows of log.csv; 0 for none.
        checkpoint_seconds: Time between checkpoints.
        notes: Anything that JSON holds, kept in the checkpoint. After a resume, `notes` is what was stored.
    """

    def __init__(
        self,
        dynamics: MolecularDynamics,
        directory: str | os.PathLike,
        *,
        resume: bool = False,
        overwrite: bool = False,
        frame_interval: int = 100,
        log_interval: int = 10,
        checkpoint_seconds: float = 300.0,
        notes: Any = None,
    ) -> None:
        integrator_name(dynamics)
        physics.check_constraints(dynamics)
        _check_count("frame_interval", frame_interval)
        _check_count("log_interval", log_interval)
        if not (isinstance(checkpoint_seconds, int | float) and checkpoint_seconds >= 0):
            raise InputError(f"checkpoint_seconds must be 0 or more, but is {checkpoint_seconds!r}")
        if resume and overwrite:
            raise InputError("a run cannot be both resumed and overwritten")
        self._dynamics, self._folder, self._seconds = dynamics, Path(directory), checkpoint_seconds
        self._writers = [
            (outputs.TRAJECTORY, outputs.write_frame, frame_interval),
            (outputs.LOG, outputs.write_row, log_interval),
        ]
        self._marks, self.notes, self._overwrite = dict(outputs.NO_MARKS), notes, overwrite
        self._checksums: damage.Checksums = {}
        self._how_to_resume = "run the script again, with resume=True"
        self._folder.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(self._folder / ".lock", timeout=0)
        with self._locked():
            self._last_seen = digest_of_checkpoint(self._folder)
            if stored := Checkpoint.load(self._folder) if resume else None:
                self._take_up(stored)
            self._refuse_another_run()

    def _take_up(self, stored: Checkpoint) -> None:
        checksums = stored.header.get("checksums", {})
        marks = damage.checked_marks(self._folder, stored.header["marks"], checksums)
        stored.restore(self._dynamics)
        self._marks, self.notes, self._overwrite = marks, stored.header["notes"], True
        self._checksums = {name: entry for name, entry in checksums.items() if marks[name]}

    def _refuse_another_run(self) -> None:
        for name in (CHECKPOINT, outputs.TRAJECTORY, outputs.LOG):
            if not self._overwrite and (self._folder / name).exists():
                remedy = "resume or overwrite it" if name == CHECKPOINT else "overwrite it"
                raise InputError(f"{self._folder} already holds a run's {name}: {remedy}, or choose another directory")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(self._lock)
            except filelock.Timeout:
                raise InputError(f"another process is running in {self._folder}") from None
            except NotImplementedError:
                pass  # some cluster file systems have no locks
            yield

    @contextlib.contextmanager
    def _alone(self) -> Iterator[None]:
        """Nobody else is in the directory, and nobody has been since this run last looked."""
        with self._locked():
            if digest_of_checkpoint(self._folder) != self._last_seen:
                raise InputError(f"another job has written to {self._folder} since this one read it: start it again")
            yield

    def run(self, steps: int) -> None:
        """Until the integrator has made `steps` in all, those before a resume included.

        However it ends, by an error, Ctrl-C or SIGTERM too, the last whole step is saved and left in the atoms.
        SIGTERM then raises SystemExit.
        """
        _check_count("steps", steps)
        try:
            notes = json.loads(json.dumps(self.notes))
        except (TypeError, ValueError) as error:
            raise InputError(f"notes must be plain data that JSON holds: {error}") from None
        if steps < self._dynamics.nsteps:
            warn(f"the run in {self._folder} is already at step {self._dynamics.nsteps}, so run({steps}) makes none")
        with self._alone(), Interrupts() as interrupts:
            self._refuse_another_run()
            if self._marks["step"] < 0:
                physics.warn_of_drift(self._dynamics)
                self._dynamics.atoms.get_forces()  # an input that cannot run must not replace anything
            try:
                self._advance(steps, notes, interrupts)
            except (KeyboardInterrupt, Terminated) as stop:
                cause = "SIGTERM" if isinstance(stop, Terminated) else "Ctrl-C"
                saved = f"step {self._dynamics.nsteps} is saved in {self._folder}"
                print(f"gpcalc: stopped by {cause}; {saved}. To go on, {self._how_to_resume}", file=sys.stderr)
                raise

    def _advance(self, steps: int, notes: Any, interrupts: Interrupts) -> None:
        dynamics, saved = self._dynamics, time.monotonic()
        state = Checkpoint.of(dynamics, self._marks, notes)
        try:
            with interrupts.held():
                self._save(state)  # first, so that no output is ever without its checkpoint
                outputs.cut_back(self._folder, self._marks)
            for _ in dynamics.irun(max(steps - dynamics.nsteps, 0)):
                dynamics.atoms.get_potential_energy()  # a long calculation must not happen while signals are held
                with interrupts.held():
                    self._record()
                    state = Checkpoint.of(dynamics, self._marks, notes)
                if time.monotonic() - saved >= self._seconds:
                    with interrupts.held():
                        self._save(state)
                    saved = time.monotonic()
        finally:
            with interrupts.held():
                self._marks = dict(state.header["marks"])
                try:
                    self._save(state)
                    outputs.cut_back(self._folder, self._marks)
                finally:
                    state.restore(dynamics)

    def _record(self) -> None:
        step = self._dynamics.nsteps
        if step > self._marks["step"]:
            for name, write, interval in self._writers:
                if interval and step % interval == 0:
                    outputs.check_size(self._folder, self._marks, name)
                    self._marks |= write(self._folder, self._dynamics)
            self._marks["step"] = step

    def _save(self, state: Checkpoint) -> None:
        outputs.flush_outputs(self._folder)
        self._checksums = damage.extended(self._folder, state.header["marks"], self._checksums)
        state.save(self._folder, self._checksums)
        self._overwrite, self._last_seen = True, digest_of_checkpoint(self._folder)
