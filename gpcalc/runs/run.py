"""Run dynamics so that they can go on after a kill at any moment."""

import json
import numbers
import os
from pathlib import Path
from typing import Any

from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError
from gpcalc.runs import physics
from gpcalc.runs.directory import RunDirectory
from gpcalc.runs.integrators import integrator_name
from gpcalc.runs.loop import run_until


def _check_count(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 0:
        raise InputError(f"{name} must be a whole number of steps, 0 or more, but is {value!r}")


class CheckpointedRun:
    """Molecular dynamics with a directory that holds its checkpoint, its trajectory and its log.

    Make the atoms and the integrator in the same way on every start. With `resume`, they then take the stored state,
    and the trajectory and the log go on from the checkpoint with no frame lost or repeated.

    Args:
        dynamics: A `Dynamics`, or one of ASE's `VelocityVerlet`, `Langevin`, `Andersen`, `Bussi`, `NVTBerendsen`,
            `NPTBerendsen`, `NoseHooverChainNVT`, `IsotropicMTKNPT` and `MTKNPT`, and not a subclass.
        directory: Where the files go. It is made if it does not exist.
        resume: Go on from the directory's checkpoint. If it has none, the run starts from the beginning.
        overwrite: Replace a run that is already in the directory.
        frame_interval: Steps between frames of trajectory.traj, or 0 for no trajectory.
        log_interval: Steps between rows of log.csv, or 0 for no log.
        checkpoint_seconds: Seconds of wall-clock time between checkpoints.
        notes: Your own data, which is kept in the checkpoint. It may be anything that JSON holds.

    Attributes:
        notes: What was passed as `notes`, or after a resume, what was stored. It may be changed before `run`.

    Raises:
        InputError: The directory holds a run that is neither resumed nor overwritten, another process is running in
            it, its files are damaged, or its run was made with other atoms, another integrator or other arguments
            of `Dynamics`.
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
        integrator_name(dynamics)  # refuses one that cannot be checkpointed
        physics.check_constraints(dynamics)
        _check_count("frame_interval", frame_interval)
        _check_count("log_interval", log_interval)
        if not (isinstance(checkpoint_seconds, int | float) and checkpoint_seconds >= 0):
            raise InputError(f"checkpoint_seconds must be 0 or more, but is {checkpoint_seconds!r}")

        self._dynamics = dynamics
        self._checkpoint_seconds = checkpoint_seconds
        self._directory = RunDirectory(
            dynamics,
            Path(directory),
            resume=resume,
            overwrite=overwrite,
            frame_interval=frame_interval,
            log_interval=log_interval,
        )
        resumed = self._directory.resumed_header
        self.notes = notes if resumed is None else resumed["notes"]

    def run(self, steps: int) -> None:
        """Run until the integrator has made `steps` in all.

        However the run ends, the last whole step is saved and is left in the atoms. That holds for an error, for
        Ctrl-C and for SIGTERM too.

        Args:
            steps: The total, which includes the steps that were made before a resume.

        Raises:
            InputError: Another job has written to the directory since this object was made, or is running in it.
            SystemExit: The process has received SIGTERM.
        """
        _check_count("steps", steps)
        try:
            notes = json.loads(json.dumps(self.notes))
        except (TypeError, ValueError) as error:
            raise InputError(f"notes must be plain data that JSON holds: {error}") from None
        with self._directory.alone():
            run_until(
                steps,
                self._dynamics,
                self._directory,
                notes=notes,
                checkpoint_seconds=self._checkpoint_seconds,
                how_to_resume="run the script again, with resume=True",
            )
