"""The thermal conductivity of Lennard-Jones argon, from the heat flux of `Dynamics`, against a published one.

    python -m benchmarks.argon

The state is a dense fluid at a reduced density of 0.6 and a reduced temperature of 1.35, with a cutoff of 2.5 σ. There
Evans (Phys. Rev. A 34, 1449) has a reduced conductivity of about 3.4 for 108 atoms, as the example KAPPA of
LAMMPS reads it from his Figure 1.
"""

import argparse

import numpy as np
import torch
from ase import units
from ase.build import bulk

from benchmarks.structures import heat
from gpcalc import Dynamics, GPCalculator, thermal_conductivity

SIGMA = 3.405  # Å
EPSILON = 119.8 * units.kB
KELVIN = 1.35 * 119.8
PUBLISHED = 3.4 * units.kB / SIGMA**2 * (EPSILON / 39.948) ** 0.5 * units.second * units.m / units.J  # W/(m K)
_TIMESTEP = 15 * units.fs


class LennardJones(torch.nn.Module):
    """Shifted to zero at the cutoff."""

    cutoff = 2.5 * SIGMA
    elements = (18,)

    def forward(self, graph):
        sixth_power = (SIGMA**2 / graph.vectors.square().sum(dim=1)) ** 3
        halves = 2 * EPSILON * (sixth_power * (sixth_power - 1) - (2.5**-12 - 2.5**-6))
        return graph.vectors.new_zeros(graph.owned).index_add(0, graph.receivers, halves)


def run(calc: GPCalculator, repeats: int, steps: int, seed: int) -> Dynamics:
    """Melt a crystal, give it its mean energy, and record the flux at constant energy."""
    atoms = heat(bulk("Ar", a=SIGMA * (4 / 0.6) ** (1 / 3), cubic=True).repeat(repeats), KELVIN, seed)
    atoms.calc = calc
    melting = Dynamics(atoms, _TIMESTEP, temperature_K=KELVIN, damping=500 * units.fs, seed=seed)
    melting.run(400)
    potentials = []
    melting.attach(lambda: potentials.append(atoms.get_potential_energy()), interval=10)
    melting.run(1000)

    momenta = atoms.get_momenta() - atoms.get_momenta().mean(axis=0)
    atoms.set_momenta(momenta)
    kinetic = 1.5 * (len(atoms) - 1) * units.kB * KELVIN + np.mean(potentials) - atoms.get_potential_energy()
    atoms.set_momenta(momenta * (kinetic / atoms.get_kinetic_energy()) ** 0.5)
    production = Dynamics(atoms, _TIMESTEP, ensemble="nve", heat_flux_interval=4)
    production.run(steps)
    return production


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3, help="there are 4 repeats³ atoms")
    parser.add_argument("--steps", type=int, default=30_000)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    with GPCalculator(LennardJones(), workers=1, threads=1, skin=1.5) as calc:
        runs = [run(calc, args.repeats, args.steps, seed) for seed in range(args.runs)]
    print(f"gpcalc:    {thermal_conductivity(runs)}")
    print(f"published: {PUBLISHED:.3g} W/(m K) at {KELVIN:.0f} K")


if __name__ == "__main__":
    main()
