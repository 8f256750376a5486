"""Dynamics on a Ray cluster: the one that RAY_ADDRESS or your own ray.init() names, or else a local one."""

from ase import units
from ase.build import bulk

from gpcalc import Dynamics, GPCalculator

atoms = bulk("Si", cubic=True).repeat(4)
atoms.rattle(0.05, seed=0)

# The calculator takes every GPU of the cluster, or else every core, and gives them back at the end of the block.
with GPCalculator("sevennet-0", launcher="ray") as calc:
    atoms.calc = calc
    dynamics = Dynamics(atoms, timestep=1 * units.fs, ensemble="nve")
    dynamics.run(10)
    print(calc.report())
