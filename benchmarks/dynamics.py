"""What every benchmark times: whole ASE steps with energy, forces and stress, on atoms that move.

The makers' calculators are timed by this file too, in their own environments, so it must not import gpcalc.
"""

import statistics
import time
from collections.abc import Callable, Sequence

from ase import Atoms, units
from ase.calculators.calculator import BaseCalculator
from ase.md.verlet import VelocityVerlet

from benchmarks.structures import heat


class Run:
    """Velocity Verlet at 1 fs from 300 K, on a copy of the atoms. It takes `warm_up` steps at once, untimed."""

    def __init__(self, atoms: Atoms, calc: BaseCalculator, warm_up: int = 2) -> None:
        self.atoms = heat(atoms.copy(), kelvin=300)
        self.atoms.calc = calc
        self._dynamics = VelocityVerlet(self.atoms, timestep=1 * units.fs)
        self.time(warm_up)

    def time(self, steps: int) -> float:
        """Take some more steps, and return the seconds per step. Rebuilds of the neighbour lists are included."""
        started = time.perf_counter()
        for _ in range(steps):
            self._dynamics.step()
            self.atoms.get_potential_energy()
            self.atoms.get_stress()
        return (time.perf_counter() - started) / max(steps, 1)


def alternate(rounds: int, *timers: Callable[[], float]) -> list[list[float]]:
    """Call the timers in turn, `rounds` times over, and return each one's list of times.

    They take turns so that a noisy machine treats all of them alike.
    """
    times: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for index, timer in enumerate(timers):
            times[index].append(timer())
    return times


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Divide two timers' times round by round, and describe the median and the range of those ratios."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f}× (rounds {min(ratios):.2f} to {max(ratios):.2f})"
