"""Read what a run has recorded, for plots and analyses. The run may be going on, and its files are not changed."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import units
from ase.io.trajectory import TrajectoryReader

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.dynamics.statistics import HeatFluxes, MeanSquaredDisplacements, RadialDistributions
from gpcalc.errors import InputError, warn
from gpcalc.runs import diffusion, log
from gpcalc.runs.checkpoint import CHECKPOINT, Checkpoint
from gpcalc.runs.outputs import LOG, TRAJECTORY
from gpcalc.runs.table import Columns, read_log

_MOST_FRAMES = 200  # that are read in place of a log, since each may have a million atoms


class Records(NamedTuple):
    """All that a run's directory holds for a plot. The log may be ahead of the rest, which is the checkpoint's."""

    folder: Path
    stored: Checkpoint | None
    columns: Columns
    msd: MeanSquaredDisplacements | None
    rdf: RadialDistributions | None
    fluxes: HeatFluxes | None

    @classmethod
    def read(cls, folder: Path) -> "Records":
        """Read a directory. It needs a checkpoint or a log.

        Raises:
            InputError: It has neither, or a file cannot be understood.
        """
        if not folder.is_dir():
            raise InputError(f"{folder} is not a directory")
        has_log = (folder / LOG).exists()
        try:
            stored = Checkpoint.load(folder)
        except InputError as error:
            if not has_log:
                raise
            warn(f"only the log is read, because {error}")
            stored = None
        if stored is None and not has_log:
            raise InputError(f"{folder} is not a run's directory: it has no {CHECKPOINT} and no {LOG}")

        columns = read_log(folder / LOG) if has_log else {}
        if stored is None:
            return cls(folder, None, columns, None, None, None)
        return cls(
            folder,
            stored,
            columns or _columns_of_trajectory(folder, stored),
            MeanSquaredDisplacements.from_variables(stored.arrays),
            RadialDistributions.from_variables(stored.arrays),
            HeatFluxes.from_variables(stored.arrays),
        )


def _columns_of_trajectory(folder: Path, stored: Checkpoint) -> Columns:
    """Return what a log would hold, for evenly spread frames of a run's trajectory."""
    path = folder / TRAJECTORY
    if not path.exists() or not path.stat().st_size:
        return {}
    rows = []
    try:
        with TrajectoryReader(path) as frames:
            for index in np.linspace(0, len(frames) - 1, min(len(frames), _MOST_FRAMES)).round().astype(int):
                frame = frames[index]
                picoseconds = frame.info["step"] * stored.header["timestep"] / log.PICOSECOND
                rows.append({"time_ps": picoseconds} | log.quantities_of(frame))
    except Exception as error:  # damaged bytes can fail in any way
        warn(f"only {len(rows)} frames of {path} are drawn, because its reader stops with {error!r:.200}")
    return {name: np.array([row.get(name, np.nan) for row in rows]) for name in log.COLUMNS if rows and name in rows[0]}


def diffusion_coefficients(run: Dynamics | str | os.PathLike) -> dict[str, diffusion.Diffusion]:
    """Estimate the self-diffusion coefficient of each element, from the displacements that a run has recorded.

    ```python
    for symbol, result in diffusion_coefficients("my-run").items():
        print(symbol, result)
    ```

    Each result prints as a line of text, and has these attributes:

    | Attribute | Meaning |
    |---|---|
    | `coefficient` | In cm²/s. It is None if the run gives none, and so are the next two. |
    | `error` | Half the width of the 95% confidence interval, in cm²/s. |
    | `window` | The two lags, in ps, between which the slope of the mean squared displacement was taken. |
    | `reason` | Why there is no coefficient, such as that the run is too short. It is None if there is one. |

    Args:
        run: A `Dynamics` that has an `msd_interval`, or the directory of such a run, which may still be going on.

    Returns:
        The result of each element that has atoms which can move, by its symbol.

    Raises:
        InputError: If the run has recorded no displacements.
    """
    if isinstance(run, Dynamics):
        return coefficients_of(run.get_msd(), run.setup())
    stored = checkpoint_of(run)
    msd = MeanSquaredDisplacements.from_variables(stored.arrays)
    if msd is None:
        raise InputError(f"the run in {run} has recorded no displacements: that takes Dynamics with an msd_interval")
    return coefficients_of(msd, stored.header["setup"])


def checkpoint_of(run: Any) -> Checkpoint:
    """Return that of a run which the user has given as something other than a `Dynamics`."""
    if not isinstance(run, str | os.PathLike):
        raise InputError(f"run must be a Dynamics or a run's directory, but is a {type(run).__name__}")
    stored = Checkpoint.load(Path(run))
    if stored is None:
        raise InputError(f"{run} is not a run's directory: it has no {CHECKPOINT}")
    return stored


def coefficients_of(msd: MeanSquaredDisplacements, setup: dict[str, Any]) -> dict[str, diffusion.Diffusion]:
    """Estimate each element's coefficient, and warn of whatever in the run's setup makes it mean something else."""
    results = {symbol: diffusion.estimate(msd, symbol) for symbol in msd.by_element}
    if all(result.coefficient is None for result in results.values()):
        return results
    if len(set(setup["temperature_K"])) > 1 or len(set(setup["pressure_GPa"])) > 1:
        warn("the run has a ramp, so each coefficient is a mean over all of its temperatures and pressures")
    if setup["thermostat"] == "langevin":
        warn(
            f"Langevin's friction, with a damping of {setup['damping'] / units.fs:.4g} fs, slows diffusion. "
            "For the material's own coefficient, use the Bussi or the Nosé-Hoover thermostat, or none."
        )
    return results
