"""What ASE's integrators would get wrong without a word."""

import ase
import numpy as np
from ase import Atoms, units
from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError, warn

_DAMP_THE_DRIFT = ("Langevin", "Andersen")
_REMOVE_IT_THEMSELVES = ("NVTBerendsen", "NPTBerendsen")  # unless told not to
_NEGLIGIBLE_SPEED = 1e-4  # Å/ps; above the rounding of a text file's momenta


def drift_speed(atoms: Atoms) -> float:
    """Of the centre of mass, in Å/ps; zero where that is negligible, or is no conserved quantity of its own."""
    if atoms.constraints or len(atoms) < 2:
        return 0.0
    speed = float(np.linalg.norm(atoms.get_momenta().sum(axis=0)) / atoms.get_masses().sum() * 1000 * units.fs)
    return speed if speed > _NEGLIGIBLE_SPEED else 0.0


def remove_drift(atoms: Atoms) -> None:
    momenta, masses = atoms.get_momenta(), atoms.get_masses()[:, None]
    atoms.set_momenta(momenta - masses * momenta.sum(axis=0) / masses.sum())


def warn_of_drift(dynamics: MolecularDynamics) -> None:
    name = type(dynamics).__name__
    if name not in (*_DAMP_THE_DRIFT, *_REMOVE_IT_THEMSELVES) and (speed := drift_speed(dynamics.atoms)):
        warn(
            f"the centre of mass moves at {speed:.3g} Å/ps, and {name} keeps that drift, which looks like diffusion. "
            "ASE's Stationary(atoms) removes it, if it is called before the integrator is made."
        )


def check_constraints(dynamics: MolecularDynamics) -> None:
    """Old chains count the fixed coordinates as free, and let their momenta grow unseen."""
    release = tuple(int(part) for part in ase.__version__.split(".")[:2])
    if dynamics.atoms.constraints and hasattr(dynamics, "_thermostat") and release < (3, 30):
        raise InputError(
            f"with constraints, the Nosé-Hoover chain of ASE {ase.__version__} holds the wrong temperature: "
            "upgrade to ASE 3.30 or later, or use the Langevin or Bussi thermostat"
        )
