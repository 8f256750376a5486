"""Turn the options of `gpcalc md` into an ASE integrator, and ramps of its targets.

They serve the runs that one of them began, and structures with a constraint that `Dynamics` does not know.
"""

import argparse
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md.bussi import Bussi
from ase.md.langevin import Langevin
from ase.md.md import MolecularDynamics
from ase.md.nose_hoover_chain import MTKNPT, IsotropicMTKNPT, NoseHooverChainNVT
from ase.md.verlet import VelocityVerlet

from gpcalc.runs.ase_private import chains

_BAROSTAT_SLOWNESS = 10  # its time constant over the thermostat's

# For each integrator, the attributes that are proportional to its target temperature. Langevin has a setter instead.
_FOLLOWS_TEMPERATURE: dict[type, tuple[str, ...]] = {
    Bussi: ("temp", "target_kinetic_energy"),
    NoseHooverChainNVT: chains.NVT_FOLLOWS_TEMPERATURE,
    IsotropicMTKNPT: chains.NPT_FOLLOWS_TEMPERATURE,
    MTKNPT: chains.NPT_FOLLOWS_TEMPERATURE,
}


def integrator(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> MolecularDynamics:
    """Return the integrator that the options ask for, at their first temperature. `Ramps` then sets its targets."""
    timestep = args.timestep * units.fs
    damping = args.damping * units.fs
    if args.ensemble == "nve":
        return VelocityVerlet(atoms, timestep)
    kelvin = args.temperature[0]
    if args.ensemble == "npt":
        kind = MTKNPT if args.anisotropic else IsotropicMTKNPT
        return kind(
            atoms, timestep, temperature_K=kelvin, pressure_au=0.0, tdamp=damping, pdamp=_BAROSTAT_SLOWNESS * damping
        )
    if args.thermostat == "nose-hoover":
        return NoseHooverChainNVT(atoms, timestep, temperature_K=kelvin, tdamp=damping)
    if args.thermostat == "bussi":
        return Bussi(atoms, timestep, temperature_K=kelvin, taut=damping, rng=rng)
    return Langevin(atoms, timestep, temperature_K=kelvin, friction=1 / damping, fixcm=False, rng=rng)


class Ramps:
    """Moves an integrator's target temperature and pressure along the straight lines between the given values.

    The targets depend on nothing but the step, so a resumed run has the same ones as an unbroken run.

    Args:
        args: The options, with the temperatures in K and the pressures in GPa.
        dynamics: What `integrator` has returned for these options.
        steps: The values are spread evenly over this many steps. After them, the last value holds.
    """

    def __init__(self, args: argparse.Namespace, dynamics: MolecularDynamics, steps: int) -> None:
        self._dynamics = dynamics
        self._steps = max(steps, 1)
        self._temperatures = args.temperature
        self._pressures = args.pressure or [0.0]
        paths = _FOLLOWS_TEMPERATURE.get(type(dynamics), ())
        self._at_first_temperature: dict[str, Any] = {path: chains.read(dynamics, path) for path in paths}

    def set_targets(self) -> None:
        """Set the targets for the integrator's next step."""
        dynamics = self._dynamics
        if isinstance(dynamics, Langevin):
            dynamics.set_temperature(temperature_K=self._current(self._temperatures))
        for path, first_value in self._at_first_temperature.items():
            factor = self._current(self._temperatures) / self._temperatures[0]
            chains.write(dynamics, path, first_value * factor)
        if isinstance(dynamics, IsotropicMTKNPT | MTKNPT):
            chains.write(dynamics, chains.TARGET_PRESSURE, self._current(self._pressures) * units.GPa)

    def _current(self, values: list[float]) -> float:
        """Return the value that a ramp through these values has at the integrator's step."""
        steps_of_values = np.linspace(0, self._steps, len(values))
        return float(np.interp(self._dynamics.nsteps, steps_of_values, values))
