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


# The lattice constants of some crystals, in Å, by ASE's name for their kind.
_CRYSTALS = {
    "fcc": "Al 4.05 Cu 3.61 Ni 3.52 Ag 4.09 Au 4.08 Pt 3.92 Pd 3.89 Ca 5.58 Pb 4.95 Rh 3.80",
    "bcc": "Fe 2.87 W 3.16 Mo 3.15 V 3.03 Nb 3.30 Ta 3.31 Cr 2.88",
    "hcp": "Mg 3.21 Ti 2.95 Zr 3.23 Co 2.51 Ru 2.70 Y 3.65",
    "diamond": "C 3.57 Si 5.43 Ge 5.66",
    "rocksalt": "NaCl 5.64 MgO 4.21 LiF 4.03 KBr 6.60 TiC 4.33 TiN 4.24 CaO 4.81 PbS 5.94 SrS 6.02",
    "zincblende": "GaAs 5.65 SiC 4.36 ZnS 5.41 InP 5.87 BN 3.62 CdTe 6.48 AlP 5.46",
    "wurtzite": "ZnO 3.25 GaN 3.19 AlN 3.11 BeO 2.70 CdS 4.14",
    "cesiumchloride": "CsCl 4.12 NiAl 2.89 FeTi 2.98 CuZn 2.95",
    "fluorite": "CaF2 5.46 CeO2 5.41 SrF2 5.80 BaF2 6.20",
}


def small_crystals(count: int, seed: int = 0) -> list[Atoms]:
    """Make different cells of 2 to 16 atoms: supercells of 55 crystals, strained by about 3% and rattled by 0.05 Å."""
    crystals = []
    for kind, text in _CRYSTALS.items():
        words = text.split()
        crystals += [bulk(name, kind, a=float(a)) for name, a in zip(words[::2], words[1::2], strict=True)]
    rng = np.random.default_rng(seed)
    cells: list[Atoms] = []
    while len(cells) < count:
        atoms = crystals[rng.integers(len(crystals))].repeat(rng.integers(1, 4, size=3).tolist())
        if 2 <= len(atoms) <= 16:
            strain = rng.normal(scale=0.03, size=(3, 3))
            atoms.set_cell(atoms.cell @ (np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
            atoms.positions += rng.normal(scale=0.05, size=(len(atoms), 3))
            cells.append(Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True))
    return cells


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
