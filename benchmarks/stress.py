"""Measure the error of float32's stress in perfect bcc, fcc and hcp cells of every element, against float64.

In a perfect crystal all atoms make the same errors, so those add up instead of cancelling.
"""

import argparse
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.data import chemical_symbols

from gpcalc import GPCalculator

# Hydrogen to bismuth, and actinium to plutonium.
ELEMENTS = chemical_symbols[1:84] + chemical_symbols[89:95]
SHARES = (0.7, 0.8, 0.87, 0.94, 1, 1.1, 1.25, 1.5)  # of an element's own volume

_TRIAL_VOLUMES = np.geomspace(5.5, 130, 22)  # Å³ per atom


class Reference(NamedTuple):
    share: float
    atoms: Atoms
    stress: np.ndarray  # [6], eV/Å³, from float64


def perfect_cell(symbol: str, kind: str, volume: float) -> Atoms:
    """Make the primitive cell of a "bcc", "fcc" or "hcp" crystal with `volume` Å³ per atom."""
    atoms = bulk(symbol, kind, a=3.0)
    scale = (volume * len(atoms) / atoms.cell.volume) ** (1 / 3)
    atoms.set_cell(atoms.cell * scale, scale_atoms=True)
    return atoms


def own_volume(calc: GPCalculator, symbol: str) -> float:
    """Find roughly the volume per atom at which an element's fcc crystal has the least energy."""
    energies = [calc.get_potential_energy(perfect_cell(symbol, "fcc", volume)) for volume in _TRIAL_VOLUMES]
    return _TRIAL_VOLUMES[np.argmin(energies)]


def cells(calc: GPCalculator, shares: Sequence[float]) -> Iterator[tuple[float, Atoms]]:
    """Yield (share, cell) for every element and kind of crystal, at each share of the element's own volume."""
    for symbol in ELEMENTS:
        volume = own_volume(calc, symbol)
        for kind in ("bcc", "fcc", "hcp"):
            for share in shares:
                yield share, perfect_cell(symbol, kind, share * volume)


def print_errors(model: str, kernels: str, references: list[Reference]) -> None:
    """Print the median error in eV/Å³, how many are large, and the largest at each share of the volume."""
    with GPCalculator(model, workers=1, kernels=kernels) as calc:
        errors = np.array([abs(calc.get_stress(cell.atoms) - cell.stress).max() for cell in references])
    shares = np.array([cell.share for cell in references])
    largest = ", ".join(f"{errors[shares == share].max():.1e} at {share}" for share in SHARES)
    large_count = np.count_nonzero(errors > 3e-6)
    print(f"{kernels}: median {np.median(errors):.1e}, {large_count} of {len(errors)} above 3e-6; {largest}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sevennet-0")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "atoms .* apart")  # the smallest volumes bring atoms very close

    with GPCalculator(args.model, workers=1, dtype="float64") as calc:
        references = [Reference(share, atoms, calc.get_stress(atoms)) for share, atoms in cells(calc, SHARES)]
    for kernels in ("fused", "plain"):
        print_errors(args.model, kernels, references)


if __name__ == "__main__":
    main()
