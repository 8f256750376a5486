"""What the README, the examples and the notebooks should find with SevenNet-0, from the makers' own calculator.

python make_manual.py FOLDER   # manual.json. Run it with the python of an environment with sevenn.

Where a short road leads to the same number, this takes another road than the example does.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from ase import Atom, units
from ase.build import bulk, fcc111
from ase.constraints import FixAtoms
from ase.eos import EquationOfState
from ase.md.nose_hoover_chain import IsotropicMTKNPT
from ase.md.verlet import VelocityVerlet
from ase.optimize import BFGS
from frames import small_water
from sevenn.calculator import SevenNetCalculator


def stiffness(calc, atoms, step=0.01):
    """The force in eV/Å² that pulls atom 0 of a perfect crystal back, for each Å that it is moved."""
    atoms.positions[0, 0] += step
    return -calc.get_forces(atoms)[0, 0] / step


def silicon(calc):
    crystals = [bulk("Si", a=a) for a in np.linspace(5.3, 5.62, 9)]
    volumes = [atoms.get_volume() for atoms in crystals]
    energies = [calc.get_potential_energy(atoms) for atoms in crystals]
    volume, _, _ = EquationOfState(volumes, energies, "birchmurnaghan").fit()
    lattice_constant = (4 * volume) ** (1 / 3)
    primitive = bulk("Si", a=lattice_constant)
    angular_frequency = np.sqrt(2 * stiffness(calc, primitive) / primitive.get_masses()[0])  # the atoms move apart
    return {
        "silicon, eV per atom": calc.get_potential_energy(bulk("Si")) / 2,
        "silicon's stiffness, eV/Å²": stiffness(calc, bulk("Si", cubic=True).repeat(2)),
        "silicon's lattice constant, Å": lattice_constant,
        "silicon's optical mode, 1/cm": angular_frequency * units._hbar * units.J * units.s / units.invcm,
    }


def vacancy_barrier(calc):
    """By symmetry, the hopping atom is halfway at the saddle, and a relaxation leaves it there."""
    energies = []
    for share in (0, 0.5):
        atoms = bulk("Cu", cubic=True).repeat(2)
        vacancy = atoms.pop(0).position
        atoms.positions[0] += share * (vacancy - atoms.positions[0])
        atoms.calc = calc
        BFGS(atoms, logfile=None).run(fmax=0.02)
        energies.append(atoms.get_potential_energy())
    return energies[1] - energies[0]


def deposition(calc):
    """The energy after each atom of examples/deposition.py has landed."""
    rng = np.random.default_rng(0)
    atoms = fcc111("Cu", (3, 3, 3), vacuum=10)
    atoms.set_constraint(FixAtoms(mask=atoms.get_tags() == 3))
    atoms.calc = calc
    for _ in range(3):
        silver = Atom("Ag", rng.random(2) @ atoms.cell[:2])
        silver.z = atoms.positions[:, 2].max() + 3.5
        silver.momentum = [0, 0, -np.sqrt(2 * silver.mass)]
        atoms.append(silver)
        VelocityVerlet(atoms, 5 * units.fs).run(50)
        yield atoms.get_potential_energy()


def volume_under_pressure(calc):
    """The volume per atom at the end of examples/npt.py."""
    atoms = bulk("Si", cubic=True).repeat(2)
    atoms.rattle(0.1, seed=0)
    atoms.calc = calc
    times = {"tdamp": 30 * units.fs, "pdamp": 300 * units.fs}
    IsotropicMTKNPT(atoms, 2 * units.fs, temperature_K=1000, pressure_au=5 * units.GPa, **times).run(100)
    return atoms.get_volume() / len(atoms)


def main(folder):
    calc = SevenNetCalculator("7net-0", device="cpu")
    values = silicon(calc)
    values["turned water, eV per molecule"] = calc.get_potential_energy(small_water((3, 3, 3))) / 27
    values["copper's vacancy barrier, eV"] = vacancy_barrier(calc)
    values["deposition, eV"] = list(deposition(calc))
    values["npt, Å³ per atom"] = volume_under_pressure(calc)
    rounded = {name: np.round(np.array(value, dtype=float), 6).tolist() for name, value in values.items()}
    (folder / "manual.json").write_text(json.dumps(rounded, indent=1, ensure_ascii=False) + "\n", "utf-8")


if __name__ == "__main__":
    torch.set_flush_denormal(True)
    with torch.jit.optimized_execution(False):
        main(Path(sys.argv[1]))
