"""What a run of dynamics is asked to do."""

from dataclasses import dataclass

from ase import units

PICOSECOND = 1000 * units.fs


@dataclass(frozen=True)
class Recipe:
    """The arguments of `Dynamics`, checked and with their defaults filled in. Times are in ASE's units."""

    timestep: float
    ensemble: str  # "nve", "nvt" or "npt"
    thermostat: str | None  # "langevin", "bussi" or "nose-hoover" under nvt, and otherwise None
    temperatures: tuple[float, ...]  # K
    pressures: tuple[float, ...]  # GPa
    damping: float
    anisotropic: bool
    seed: int
    ramp_steps: int | None  # None until the first run has set it
    msd_interval: int
    rdf_interval: int
    rdf_cutoff: float  # Å
    heat_flux_interval: int = 0
    has_inner: bool = False  # whether a second model drives inner steps
    inner_steps: int = 1  # in each step

    @property
    def inner_timestep(self) -> float:
        """The time between two kicks of the forces."""
        return self.timestep / self.inner_steps

    @property
    def has_ramp(self) -> bool:
        """Whether a target changes with time."""
        return len(self.temperatures) > 1 or len(self.pressures) > 1

    @property
    def has_chain(self) -> bool:
        """Whether a Nosé-Hoover chain holds the temperature."""
        return self.thermostat == "nose-hoover" or self.ensemble == "npt"

    def targets(self, step: int) -> tuple[float, float]:
        """Return kT in eV and the pressure in eV/Å³, for the step that starts from `step`."""
        progress = step / (self.ramp_steps or 1)
        return units.kB * _along(self.temperatures, progress), units.GPa * _along(self.pressures, progress)


def _along(values: tuple[float, ...], progress: float) -> float:
    """Follow the straight lines through evenly spread values, from the first at 0 to the last at 1 and beyond."""
    if not values:
        return 0.0
    place = progress * (len(values) - 1)
    before = int(place)
    if before >= len(values) - 1:
        return values[-1]
    return values[before] + (place - before) * (values[before + 1] - values[before])
