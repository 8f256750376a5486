"""The velocities that a new run of `gpcalc md` starts with."""

import argparse
import sys

import numpy as np
from ase import Atoms

from gpcalc.cli import ensembles, supercell
from gpcalc.errors import warn
from gpcalc.runs import physics

_AT_REST = 1e-12  # eV; atoms with less kinetic energy came without velocities


def prepare(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> None:
    """Keep the velocities of the input, less any drift, or draw new ones."""
    if args.repeat != supercell.ONCE:
        _prepare_copies(args, atoms, rng)
        return
    has_temperature = args.temperature is not None
    is_redrawn = has_temperature and args.ensemble == "nve"  # there, the temperature can mean nothing else
    would_keep_drift = not is_redrawn and not ensembles.is_langevin(args)
    speed = physics.drift_speed(atoms)
    if speed and would_keep_drift:
        atoms.set_momenta(physics.without_drift(atoms.get_momenta(), atoms.get_masses()))
        print(f"Removed a drift of the centre of mass of {speed:.3g} Å/ps from the velocities", file=sys.stderr)
    if is_redrawn or (has_temperature and atoms.get_kinetic_energy() < _AT_REST):
        draw(atoms, args.temperature[0], rng)


def _prepare_copies(args: argparse.Namespace, atoms: Atoms, rng: np.random.Generator) -> None:
    """Draw new velocities for a supercell. With the same ones, its copies would move alike for ever."""
    if physics.drift_speed(atoms):
        atoms.set_momenta(physics.without_drift(atoms.get_momenta(), atoms.get_masses()))
    has_velocities = atoms.get_kinetic_energy() >= _AT_REST
    if args.temperature is None and not has_velocities:
        warn("all copies start at rest, so they will move alike for ever; --temperature would set them apart")
        return
    kelvin = atoms.get_temperature() if args.temperature is None else args.temperature[0]
    draw(atoms, kelvin, rng)
    if has_velocities:
        print(f"Drew new velocities at {kelvin:.4g} K, so that the copies do not move alike", file=sys.stderr)


def draw(atoms: Atoms, kelvin: float, rng: np.random.Generator) -> None:
    """Give the atoms Maxwell-Boltzmann velocities with no drift, scaled to exactly that temperature."""
    masses = atoms.get_masses()
    momenta = rng.standard_normal((len(atoms), 3)) * np.sqrt(masses[:, None])
    if len(atoms) > 1:  # a single atom would be left at rest
        momenta = physics.without_drift(momenta, masses)
    atoms.set_momenta(momenta)
    if atoms.get_kinetic_energy():  # there is none if all atoms are fixed
        atoms.set_momenta(atoms.get_momenta() * np.sqrt(kelvin / atoms.get_temperature()))
