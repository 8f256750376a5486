"""Make the steps of a run, and save the last whole one however the run ends."""

import contextlib
import sys
import time
from collections.abc import Callable, Generator
from typing import Any, cast

from ase.md.md import MolecularDynamics

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import warn
from gpcalc.runs import physics
from gpcalc.runs.checkpoint import Checkpoint
from gpcalc.runs.directory import RunDirectory
from gpcalc.runtime.signals import Interrupts, Terminated


def run_until(
    steps: int,
    dynamics: MolecularDynamics,
    directory: RunDirectory,
    *,
    notes: Any,
    checkpoint_seconds: float,
    how_to_resume: str,
    on_start: Callable[[], None] | None = None,
) -> None:
    """Run an integrator until it has made `steps` in all. The caller must be inside `directory.alone()`.

    Args:
        steps: Those before a resume are included.
        dynamics: The integrator that the directory was made with.
        directory: Where the outputs and the checkpoints go.
        notes: Data that JSON holds, which is kept in every checkpoint.
        checkpoint_seconds: Time between checkpoints.
        how_to_resume: After Ctrl-C or SIGTERM, this completes the sentence "To go on, ...".
        on_start: It is called once the atoms have proved that they can be computed, before any file is changed.
    """
    if steps < dynamics.nsteps:
        warn(f"the run in {directory.folder} is already at step {dynamics.nsteps}, so run({steps}) makes none")
    steps_left = max(steps - dynamics.nsteps, 0)
    is_new = directory.marks["step"] < 0
    if is_new:
        physics.warn_of_drift(dynamics)

    with Interrupts() as interrupts:
        keeper = _Keeper(dynamics, directory, interrupts, notes, checkpoint_seconds, on_start)
        try:
            if isinstance(dynamics, Dynamics):
                _advance_on_ranks(steps_left, dynamics, keeper)
            else:
                _advance_with_ase(steps_left, dynamics, keeper)
        except (KeyboardInterrupt, Terminated) as stop:
            if keeper.has_begun or not is_new:
                cause = "SIGTERM" if isinstance(stop, Terminated) else "Ctrl-C"
                saved = f"step {dynamics.nsteps} is saved in {directory.folder}"
                print(f"gpcalc: stopped by {cause}; {saved}. To go on, {how_to_resume}", file=sys.stderr)
            raise


class _Keeper:
    """Writes the outputs and the checkpoints of one call of `run_until`, which describes the arguments."""

    def __init__(
        self,
        dynamics: MolecularDynamics,
        directory: RunDirectory,
        interrupts: Interrupts,
        notes: Any,
        checkpoint_seconds: float,
        on_start: Callable[[], None] | None,
    ) -> None:
        self.directory = directory
        self.interrupts = interrupts
        self.checkpoint_seconds = checkpoint_seconds
        self.has_begun = False
        self._dynamics = dynamics
        self._notes = notes
        self._on_start = on_start
        self._last_save = time.monotonic()

    def state(self) -> Checkpoint:
        """Return the state of the integrator, which must be between two steps."""
        return Checkpoint.of(self._dynamics, self.directory.marks, self._notes)

    def begin(self) -> None:
        """Save the first state, and remove from the outputs what a killed or a replaced run has left."""
        with self.interrupts.held():
            if self._on_start is not None:
                self._on_start()
            self.directory.settle_at(self.state())
            self.has_begun = True
            self._last_save = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._last_save >= self.checkpoint_seconds:
            with self.interrupts.held():
                self.directory.save(self.state())
            self._last_save = time.monotonic()


def _advance_on_ranks(steps: int, dynamics: Dynamics, keeper: _Keeper) -> None:
    """Make the steps, stopping the ranks only for a frame, a row or a checkpoint.

    However `Dynamics` ends, it is at a whole step. If that step's frame or row is missing, the resume writes it.
    Signals are held back during every write, and on the way from an error to the last save.
    """
    directory = keeper.directory
    stops = cast(Generator, dynamics.stops(steps, directory.intervals, keeper.checkpoint_seconds))
    with contextlib.closing(stops):
        next(stops)  # an input that cannot run must not replace anything
        keeper.begin()
        with keeper.interrupts.held():
            try:
                directory.record()
                with keeper.interrupts.released():
                    for _ in stops:
                        dynamics.atoms.get_potential_energy()  # an observer may have moved the atoms
                        with keeper.interrupts.held():
                            directory.record()
                        keeper.save_if_due()
            finally:
                directory.settle_at(keeper.state())


def _advance_with_ase(steps: int, dynamics: MolecularDynamics, keeper: _Keeper) -> None:
    """Make the steps, keeping a copy of the state after each.

    An error or a signal can strike in the middle of a step, when the atoms have moved but their momenta are only half
    updated. That is why the copy is what gets saved at the end, and why the integrator is then put back to it.
    """
    directory = keeper.directory
    dynamics.atoms.get_forces()  # an input that cannot run must not replace anything
    state = keeper.state()
    keeper.begin()
    with keeper.interrupts.held():
        try:
            with keeper.interrupts.released():
                # ASE yields once before the first step, and then after each.
                for _ in dynamics.irun(steps):
                    dynamics.atoms.get_potential_energy()  # a long calculation must not happen while signals are held
                    with keeper.interrupts.held():
                        directory.record()
                        state = keeper.state()
                    keeper.save_if_due()
        finally:
            try:
                directory.settle_at(state)
            finally:
                state.restore(dynamics)
