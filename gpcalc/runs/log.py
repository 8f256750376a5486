"""The columns of log.csv, and the numbers that go into a row."""

from pathlib import Path

import numpy as np
from ase import Atoms, units
from ase.md.md import MolecularDynamics

from gpcalc.dynamics.doubts import largest_deviation
from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.dynamics.statistics import ForceDeviations, ForceDifferences
from gpcalc.motion.recipe import PICOSECOND
from gpcalc.runs import physics
from gpcalc.runtime.files import replacing

STRESS_COLUMNS = tuple(f"stress_{axes}_GPa" for axes in ("xx", "yy", "zz", "yz", "xz", "xy"))
LENGTH_COLUMNS = ("a_A", "b_A", "c_A")
ANGLE_COLUMNS = ("alpha_deg", "beta_deg", "gamma_deg")

# A log that version 1 of the format began has only these, and keeps them.
FIRST_COLUMNS = (
    "step",
    "time_ps",
    "temperature_K",
    "potential_eV",
    "kinetic_eV",
    "total_eV",
    "pressure_GPa",
    "volume_A3",
    "density_g_cm3",
)
COLUMNS = (*FIRST_COLUMNS, "conserved_eV", *STRESS_COLUMNS, *LENGTH_COLUMNS, *ANGLE_COLUMNS, "wall_time_s")
DIFFERENCE_COLUMNS = ("force_difference_rms_eV_A", "force_difference_max_eV_A")  # only if two models are compared
DEVIATION_COLUMN = "force_deviation_max_eV_A"  # only for a committee
OPTIONAL_COLUMNS = (*DIFFERENCE_COLUMNS, DEVIATION_COLUMN)


def row_of(dynamics: MolecularDynamics, wall_seconds: float) -> dict[str, float]:
    """Return the numbers of an integrator's step by their columns. A quantity that is not defined is left out."""
    row = {
        "step": dynamics.nsteps,
        "time_ps": dynamics.get_time() / PICOSECOND,
        "wall_time_s": round(wall_seconds, 4),
    }
    conserved = physics.conserved_energy(dynamics)
    if conserved is not None:
        row["conserved_eV"] = conserved
    found = dynamics.last_force_differences() if isinstance(dynamics, Dynamics) else None
    if found is not None:
        row.update(zip(DIFFERENCE_COLUMNS, (found.rms[0], found.largest[0]), strict=True))
    deviation = largest_deviation(dynamics.atoms)
    if deviation is not None:
        row[DEVIATION_COLUMN] = deviation
    return row | quantities_of(dynamics.atoms)


def write_differences(path: Path, found: ForceDifferences, timestep: float) -> None:
    """Write a table with a row for every comparison of two models, where the log has only some."""
    titles = ["step", "time_ps", *DIFFERENCE_COLUMNS, "conserved_eV"]
    columns = [found.steps, found.steps * timestep / PICOSECOND, found.rms, found.largest, found.conserved_energies]
    _write_table(path, titles, columns)


def write_deviations(path: Path, found: ForceDeviations, timestep: float) -> None:
    """Write a table with a row for every step of a committee."""
    columns = [found.steps, found.steps * timestep / PICOSECOND, found.largest]
    _write_table(path, ["step", "time_ps", DEVIATION_COLUMN], columns)


def _write_table(path: Path, titles: list[str], columns: list[np.ndarray]) -> None:
    with replacing(path) as partial:
        np.savetxt(partial, np.column_stack(columns), fmt="%.12g", delimiter=",", header=",".join(titles), comments="")


def quantities_of(atoms: Atoms) -> dict[str, float]:
    """Return the part of a row that needs only the atoms and their results."""
    potential = atoms.get_potential_energy()
    kinetic = atoms.get_kinetic_energy()
    row = {"potential_eV": potential, "kinetic_eV": kinetic, "total_eV": potential + kinetic}
    if atoms.get_number_of_degrees_of_freedom():  # there are none if all atoms are fixed
        row["temperature_K"] = atoms.get_temperature()
    if not atoms.cell.any():
        return row

    row.update(zip(LENGTH_COLUMNS + ANGLE_COLUMNS, atoms.cell.cellpar(), strict=True))
    if not atoms.cell.volume:
        return row

    row["volume_A3"] = atoms.cell.volume
    row["density_g_cm3"] = physics.density(atoms)
    if "stress" in atoms.calc.implemented_properties:
        stress = atoms.get_stress(include_ideal_gas=True) / units.GPa
        row["pressure_GPa"] = -stress[:3].mean()
        row.update(zip(STRESS_COLUMNS, stress, strict=True))
    return row
