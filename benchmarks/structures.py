"""The structures that benchmarks and tests run on. Stored references depend on their exact positions."""

import numpy as np
from ase import Atoms
from ase.build import bulk, molecule
from scipy.spatial.transform import Rotation

_SPACING = 3.104  # Å between molecules at 1 g/cm³
_BOLTZMANN = 8.617333e-5  # eV/K


def water(*counts: int, seed: int = 0) -> Atoms:
    """Put randomly turned molecules on a periodic cubic grid. water(n) has 3 n³ atoms, and water(a, b, c) has 3 a b c.

    Each molecule's atoms are consecutive, with the oxygen first.
    """
    if len(counts) == 1:
        counts = (counts[0], counts[0], counts[0])
    centres = np.indices(counts).reshape(3, -1).T * _SPACING  # [molecules, 3]
    template = molecule("H2O")
    from_oxygen = template.positions - template.positions[0]  # [3 atoms, 3]

    # Quaternions with normally distributed components give all rotations the same chance.
    quaternions = np.random.default_rng(seed).normal(size=(len(centres), 4))
    rotations = Rotation.from_quat(quaternions).as_matrix()  # [molecules, 3, 3]
    positions = centres[:, None] + from_oxygen @ rotations  # [molecules, 3 atoms, 3]
    return Atoms(
        np.tile(template.numbers, len(centres)),
        positions=positions.reshape(-1, 3),
        cell=np.array(counts) * _SPACING,
        pbc=True,
    )


def silicon(repeats: int, seed: int = 0) -> Atoms:
    """Make a rattled crystal of 8 repeats³ atoms."""
    atoms = bulk("Si", cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=seed)
    return atoms


def argyrodite() -> Atoms:
    """Make the cubic cell of Li6PS5Cl, a conductor of lithium ions, with its 52 atoms on ordered sites."""
    from ase.spacegroup import crystal

    sites = [(0.25, 0.02, 0.75), (0.5, 0.5, 0.5), (0.616, 0.384, 0.616), (0.25, 0.25, 0.75), (0, 0, 0)]
    atoms = crystal(["Li", "P", "S", "S", "Cl"], sites, spacegroup=216, cellpar=[10.2] * 3 + [90] * 3)
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)


def droplet() -> Atoms:
    """Make a ball of about 10,000 atoms of water, off centre in a box that is mostly vacuum."""
    block = water(20)
    oxygens = block.positions[::3]
    centre = np.array([30, 30, 30])  # Å
    is_in_ball = np.linalg.norm(oxygens - centre, axis=1) < 28.8
    atoms = _keep_molecules(block, is_in_ball)
    atoms.cell = [160, 75, 75]
    return atoms


def half_dense() -> Atoms:
    """Make a long box of about 10,000 atoms of water, in which one half has lost half of its molecules."""
    block = water(31, 12, 12)
    oxygens = block.positions[::3]
    is_in_dense_half = oxygens[:, 0] < 48  # Å, of 96
    is_lucky = np.random.default_rng(0).random(len(oxygens)) < 0.5
    return _keep_molecules(block, is_in_dense_half | is_lucky)


def _keep_molecules(atoms: Atoms, is_kept: np.ndarray) -> Atoms:
    """Select whole molecules of water by a mask of shape [molecules]."""
    return atoms[np.repeat(is_kept, 3)]


def heat(atoms: Atoms, kelvin: float, seed: int = 0) -> Atoms:
    """Give the atoms Maxwell-Boltzmann momenta, and return them."""
    deviations = np.sqrt(atoms.get_masses() * _BOLTZMANN * kelvin)  # of each component of an atom's momentum
    noise = np.random.default_rng(seed).normal(size=(len(atoms), 3))
    atoms.set_momenta(deviations[:, None] * noise)
    return atoms
