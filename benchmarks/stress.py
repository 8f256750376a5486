"""The error of float32's stress in perfect bcc, fcc and hcp cells of every element, against float64."""

import argparse
import itertools
import warnings

import numpy as np
from ase.build import bulk
from ase.data import chemical_symbols

from gpcalc import GPCalculator

ELEMENTS = [chemical_symbols[number] for number in [*range(1, 84), *range(89, 95)]]
SHARES = 0.7, 0.8, 0.87, 0.94, 1, 1.1, 1.25, 1.5  # of an element's own volume


def perfect_cell(symbol, kind, volume):
    atoms = bulk(symbol, kind, a=3.0)
    atoms.set_cell(atoms.cell * (volume * len(atoms) / atoms.cell.volume) ** (1 / 3), scale_atoms=True)
    return atoms


def cells(calc, shares):
    """With their shares. An element's own volume is about that of its fcc cell's least energy."""
    for symbol in ELEMENTS:
        volumes = np.geomspace(5.5, 130, 22)
        own = volumes[np.argmin([calc.get_potential_energy(perfect_cell(symbol, "fcc", v)) for v in volumes])]
        for kind, share in itertools.product(("bcc", "fcc", "hcp"), shares):
            yield share, perfect_cell(symbol, kind, share * own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sevennet-0")
    model = parser.parse_args().model
    warnings.filterwarnings("ignore", "atoms .* apart")
    with GPCalculator(model, workers=1, dtype="float64") as double:
        exact = [(share, atoms, double.get_stress(atoms)) for share, atoms in cells(double, SHARES)]
    for kernels in ("fused", "plain"):
        with GPCalculator(model, workers=1, kernels=kernels) as single:
            shares, errors = np.transpose([(s, abs(single.get_stress(a) - stress).max()) for s, a, stress in exact])
        largest = ", ".join(f"{errors[shares == share].max():.1e} at {share}" for share in SHARES)
        print(f"{kernels}: median {np.median(errors):.1e}, {sum(errors > 3e-6)} of {len(errors)} above 3e-6; {largest}")
