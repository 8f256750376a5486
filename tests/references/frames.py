"""The structures that the makers' code labels, for the scripts beside this file."""

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, graphene, molecule
from ase.calculators.singlepoint import SinglePointCalculator
from ase.io import write


def _named(name, atoms):
    """A bare copy, with no more digits than an extended XYZ file keeps."""
    return Atoms(atoms.numbers, atoms.positions.round(8), cell=atoms.cell, pbc=atoms.pbc, info={"name": name})


def structures():
    """Two crystals, a surface, a molecule, and a pair of atoms far closer than any bond."""
    quartz_like = Atoms("Si2O4", cell=[[4.9, 0, 0], [-2.1, 4.3, 0], [0.4, 0.7, 3.9]], pbc=True)
    quartz_like.set_scaled_positions(
        [[0, 0, 0], [0.5, 0.5, 0.5], [0.3, 0.3, 0.1], [0.7, 0.75, 0.9], [0.8, 0.2, 0.5], [0.2, 0.8, 0.45]]
    )
    slab = fcc111("Cu", (2, 2, 2), vacuum=6) + molecule("CO")
    slab.positions[-2:] += (1, 1, 10.6)
    frames = {
        "oxide": quartz_like.repeat((2, 1, 1)),
        "magnesia": bulk("MgO", "rocksalt", 4.2, cubic=True).repeat((2, 1, 1)),
        "adsorbate": slab,
        "benzene": molecule("C6H6"),
        "close-pair": Atoms("CHO", [(0, 0, 0), (0.6, 0.1, 0), (0, 2, 0)], cell=[7, 7, 7], pbc=True),
    }
    for seed, (name, atoms) in enumerate(frames.items()):
        atoms.rattle(0.04, seed=seed)
        yield _named(name, atoms)


def awkward_structures():
    """Structures with few edges or none, with no cell or part of one, and with atoms that neighbour themselves."""
    slab = fcc111("Cu", (3, 3, 2), vacuum=8, periodic=True) + molecule("CO")
    slab.positions[-2:] += (2, 2, 13)
    frames = {
        "one-atom-cell": bulk("Cu"),
        "periodic-slab": slab,
        "sheet": graphene(size=(3, 3, 1)),
        "ethanol": molecule("CH3CH2OH"),
        "hydrogen": molecule("H2"),
        "lone-atom": Atoms("Cu"),
        "pair-beyond-cutoff": Atoms("H2", [(0, 0, 0), (8, 0, 0)], cell=[20, 20, 20], pbc=True),
    }
    for seed, (name, atoms) in enumerate(frames.items()):
        atoms.rattle(0.04, seed=seed)
        yield _named(name, atoms)


def all_structures():
    return [*structures(), *awkward_structures()]


def small_water(counts=(2, 2, 2)):
    """Turned molecules on a grid, at 1 g/cm³."""
    box = molecule("H2O", cell=[3.104] * 3, pbc=True).repeat(counts)
    for index in range(np.prod(counts)):
        turned = box[3 * index : 3 * index + 3]
        turned.euler_rotate(50 * index, 70 * index, 110 * index, center=turned.positions[0].copy())
        box.positions[3 * index : 3 * index + 3] = turned.positions
    return box


def elements(frames):
    return sorted({int(number) for atoms in frames for number in atoms.numbers})


def write_labelled(path, frames, label):
    """Write the frames with their results. `label(atoms)` gives those, under ASE's names."""
    copies = [atoms.copy() for atoms in frames]
    for atoms in copies:
        results = label(atoms)
        if not atoms.cell.volume:
            results.pop("stress", None)
        atoms.calc = SinglePointCalculator(atoms, **results)
    write(path, copies)
