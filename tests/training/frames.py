"""Small labelled frames for the tests of training."""

import numpy as np
from ase.calculators.singlepoint import SinglePointCalculator

from benchmarks.structures import water
from tests.helpers import sheared


def structures(elements, count):
    """Thin periodic cells of different sizes, and as every third a cluster."""
    frames = []
    for index in range(count):
        atoms = sheared(water(2, 1 + index % 2, 1, seed=index))
        atoms.numbers = np.random.default_rng(index).choice(elements, len(atoms))
        atoms.pbc = index % 3 != 2
        frames.append(atoms)
    return frames


def labelled(frames, calc, factor=1.3, shifts=None):
    """Model-labelled: the calculator's results times a factor, with other reference energies by atomic number."""
    for atoms in frames:
        results = {name: factor * calc.get_property(name, atoms) for name in ("energy", "forces", "stress")}
        results["energy"] += sum((shifts or {}).get(number, 0) for number in atoms.numbers)
        if not atoms.pbc.any():
            del results["stress"]
        atoms.calc = SinglePointCalculator(atoms, **results)
    return frames
