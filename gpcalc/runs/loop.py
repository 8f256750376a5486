"""Make the steps of a run, and save the last whole one however the run ends."""

import sys
import time
from typing import Any

from ase.md.md import MolecularDynamics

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
) -> None:
    """Run an integrator until it has made `steps` in all. The caller must be inside `directory.alone()`.

    Args:
        steps: Those before a resume are included.
        dynamics: The integrator that the directory was made with.
        directory: Where the outputs and the checkpoints go.
        notes: Data that JSON holds, which is kept in every checkpoint.
        checkpoint_seconds: Time between checkpoints.
        how_to_resume: After Ctrl-C or SIGTERM, this completes the sentence "To go on, ...".
    """
    if steps < dynamics.nsteps:
        warn(f"the run in {directory.folder} is already at step {dynamics.nsteps}, so run({steps}) makes none")
    with Interrupts() as interrupts:
        is_new = directory.marks["step"] < 0
        if is_new:
            physics.warn_of_drift(dynamics)
            dynamics.atoms.get_forces()  # an input that cannot run must not replace anything
        try:
            _advance(steps, dynamics, directory, interrupts, notes=notes, checkpoint_seconds=checkpoint_seconds)
        except (KeyboardInterrupt, Terminated) as stop:
            cause = "SIGTERM" if isinstance(stop, Terminated) else "Ctrl-C"
            saved = f"step {dynamics.nsteps} is saved in {directory.folder}"
            print(f"gpcalc: stopped by {cause}; {saved}. To go on, {how_to_resume}", file=sys.stderr)
            raise


def _advance(
    steps: int,
    dynamics: MolecularDynamics,
    directory: RunDirectory,
    interrupts: Interrupts,
    *,
    notes: Any,
    checkpoint_seconds: float,
) -> None:
    """Make the steps, keeping a copy of the state after each.

    An error or a signal can strike in the middle of a step, when the atoms have moved but their momenta are only half
    updated. That is why the copy is what gets saved at the end, and why the integrator is then put back to it.
    Signals are held back during every write, and at no other time.
    """
    last_save = time.monotonic()
    state = Checkpoint.of(dynamics, directory.marks, notes)
    try:
        with interrupts.held():
            directory.settle_at(state)
        # ASE yields once before the first step, and then after each.
        for _ in dynamics.irun(max(steps - dynamics.nsteps, 0)):
            dynamics.atoms.get_potential_energy()  # a long calculation must not happen while signals are held
            with interrupts.held():
                directory.record()
                state = Checkpoint.of(dynamics, directory.marks, notes)
            if time.monotonic() - last_save >= checkpoint_seconds:
                with interrupts.held():
                    directory.save(state)
                last_save = time.monotonic()
    finally:
        with interrupts.held():
            try:
                directory.settle_at(state)
            finally:
                state.restore(dynamics)
