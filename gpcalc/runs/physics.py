"""Quantities that a run reports, and checks for what ASE's integrators would get wrong without a word."""

from typing import Any

import ase
import numpy as np
from ase import Atoms, units
from ase.md.md import MolecularDynamics

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import InputError, warn

# Drift is a motion of the centre of mass. The integrators that are not listed here keep it for ever.
_DAMP_THE_DRIFT = ("Langevin", "Andersen")
_REMOVE_THE_DRIFT = ("NVTBerendsen", "NPTBerendsen")  # unless they are told not to
_NEGLIGIBLE_SPEED = 1e-4  # Å/ps; above the rounding of a text file's momenta

_WITH_A_CHAIN = ("NoseHooverChainNVT", "IsotropicMTKNPT", "MTKNPT")
_CHAINS_KNOW_CONSTRAINTS = (3, 30)  # from this release of ASE on
_TO_G_PER_CM3 = 1e27  # from kg/Å³


def density(atoms: Atoms) -> float:
    """Return the mass density in g/cm³, of atoms whose cell has a volume."""
    return atoms.get_masses().sum() / atoms.cell.volume * _TO_G_PER_CM3 / units.kg


def conserved_energy(dynamics: Any) -> float | None:
    """Return the energy in eV that an integrator keeps constant, or None if it keeps no account of its heat."""
    name = type(dynamics).__name__
    atoms = dynamics.atoms
    if isinstance(dynamics, Dynamics):
        return dynamics.get_conserved_energy()
    if name == "VelocityVerlet":
        return atoms.get_total_energy()
    if name == "Bussi":
        return atoms.get_total_energy() - dynamics.transferred_energy
    if name in _WITH_A_CHAIN and "free_energy" in atoms.calc.implemented_properties:  # ASE asks for that one
        return dynamics.get_conserved_energy()
    return None


def drift_speed(atoms: Atoms) -> float:
    """Return the speed of the centre of mass in Å/ps, or zero if there is no drift worth removing.

    Under constraints the total momentum is not conserved, and for a single atom it is all the motion that there is.
    """
    if atoms.constraints or len(atoms) < 2:
        return 0.0
    momentum = np.linalg.norm(atoms.get_momenta().sum(axis=0))
    speed = float(momentum / atoms.get_masses().sum() * 1000 * units.fs)
    return speed if speed > _NEGLIGIBLE_SPEED else 0.0


def without_drift(momenta: np.ndarray, masses: np.ndarray) -> np.ndarray:
    """Return momenta [atoms, 3] as they are seen from the centre of mass. The masses are [atoms]."""
    return momenta - masses[:, None] * momenta.sum(axis=0) / masses.sum()


def warn_of_drift(dynamics: MolecularDynamics) -> None:
    """Warn if the centre of mass moves, and the integrator will keep it moving."""
    name = type(dynamics).__name__
    if name in _DAMP_THE_DRIFT or name in _REMOVE_THE_DRIFT:
        return
    if isinstance(dynamics, Dynamics) and dynamics.thermostat == "langevin":
        return
    if speed := drift_speed(dynamics.atoms):
        warn(
            f"the centre of mass moves at {speed:.3g} Å/ps, and {name} keeps that drift, which looks like diffusion. "
            "ASE's Stationary(atoms) removes it, if it is called before the integrator is made."
        )


def check_constraints(dynamics: MolecularDynamics) -> None:
    """Refuse constraints under a Nosé-Hoover chain that counts fixed coordinates as free, as older ASE's does."""
    release = tuple(int(part) for part in ase.__version__.split(".")[:2])
    has_a_chain = type(dynamics).__name__ in _WITH_A_CHAIN
    if dynamics.atoms.constraints and has_a_chain and release < _CHAINS_KNOW_CONSTRAINTS:
        raise InputError(
            f"with constraints, the Nosé-Hoover chain of ASE {ase.__version__} holds the wrong temperature: "
            "upgrade to ASE 3.30 or later, or use the Langevin or Bussi thermostat"
        )
