"""The thermal conductivity of the runs that a user names, and their samples of the heat flux as a table."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.dynamics.statistics import HeatFluxes
from gpcalc.errors import InputError, warn
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.runs.conductivity import Conductivity, estimate
from gpcalc.runs.records import checkpoint_of
from gpcalc.runtime.files import replacing

Run = Dynamics | str | os.PathLike


def thermal_conductivity(runs: Run | Iterable[Run]) -> Conductivity:
    """Estimate the thermal conductivity by Green and Kubo's formula, from the heat flux that runs have recorded.

    ```python
    print(thermal_conductivity(["run-1", "run-2", "run-3"]))
    ```

    The result prints as a line of text, and has these attributes. Conductivities are in W/(m K), and times in ps.

    | Attribute | Meaning |
    |---|---|
    | `value` | The mean over the three axes. It is None if the runs give none, and so are the next three. |
    | `error` | Half the width of its 95% confidence interval. |
    | `by_axis` | The values along x, y and z. |
    | `window` | The two lags between which the running integral was averaged. |
    | `reason` | Why there is no value, such as that the runs are too short. It is None if there is one. |
    | `temperature` | The mean, in K. |
    | `lags`, `running`, `band` | The running integral against the lag, and half the width of its confidence band. |

    Args:
        runs: A `Dynamics` that has a `heat_flux_interval`, or the directory of such a run, or several of either.

    Returns:
        The estimate from all of them together.

    Raises:
        InputError: If a run has recorded no heat flux, or the runs differ in elements, sampling or temperature.
    """
    listed = [runs] if isinstance(runs, str) or not isinstance(runs, Iterable) else list(runs)
    if not listed:
        raise InputError("a conductivity needs at least one run")
    found = [_read(run) for run in listed]
    for index, (fluxes, _) in enumerate(found):
        if any(np.array_equal(fluxes.total, earlier.total) for earlier, _ in found[:index]):
            raise InputError(f"{listed[index]} repeats another run; independent runs need different seeds")
    return conductivity_of(found)


def _read(run: Any) -> tuple[HeatFluxes, dict[str, Any]]:
    """Return a run's samples and its setup."""
    if isinstance(run, Dynamics):
        return run.get_heat_flux(), run.setup()
    stored = checkpoint_of(run)
    fluxes = HeatFluxes.from_variables(stored.arrays)
    if fluxes is None:
        raise InputError(f"the run in {run} has recorded no heat flux: that takes --heat-flux, or heat_flux_interval")
    return fluxes, stored.header["setup"]


def conductivity_of(runs: list[tuple[HeatFluxes, dict[str, Any]]]) -> Conductivity:
    """Estimate it, and warn of whatever in the runs' setups makes it mean something else."""
    result = estimate([fluxes for fluxes, _ in runs])
    setups = [setup for _, setup in runs]
    if any(len(set(setup["temperature_K"])) > 1 or len(set(setup["pressure_GPa"])) > 1 for setup in setups):
        warn("a run has a ramp, but Green and Kubo's formula holds only in equilibrium")
    dampings = [setup["damping"] for setup in setups if setup["thermostat"] == "langevin"]
    if dampings:
        warn(
            f"Langevin's friction, with a damping of {min(dampings) / units.fs:.4g} fs, lowers the conductivity. "
            'For the material\'s own, use the ensemble "nve".'
        )
    return result


def write_table(path: Path, fluxes: HeatFluxes) -> None:
    """Write the samples as CSV, for other programs. Fluxes are in eV Å/ps, and currents in Å/ps."""
    vectors = {"flux": fluxes.total, "potential_flux": fluxes.potential}
    vectors |= {f"current_{symbol}": current for symbol, current in fluxes.currents.items()}
    titles = ["time_ps", "temperature_K", "volume_A3"]
    for name in vectors:
        unit = "A_ps" if name.startswith("current") else "eV_A_ps"
        titles += [f"{name}_{axis}_{unit}" for axis in "xyz"]
    scalars = [fluxes.times / PICOSECOND, fluxes.temperatures, fluxes.volumes]
    table = np.column_stack([*scalars, PICOSECOND * np.hstack(list(vectors.values()))])
    with replacing(path) as partial:
        np.savetxt(partial, table, fmt="%.12g", delimiter=",", header=",".join(titles), comments="")
