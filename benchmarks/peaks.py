"""The highest peak of g(r), and how far a student's is from its teacher's on the very same frames."""

import numpy as np
from ase import Atoms, units
from scipy.special import softmax

from gpcalc import GPCalculator
from gpcalc.calculator import structure_of
from gpcalc.domain.bonds import pairs_within

BLOCKS = 4  # of a run, whose scatter gives an error bar
REACH = 5.0  # Å

_BIN_EDGES = np.linspace(0, REACH, 201)  # as in `Dynamics`
_DISTANCES = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2
_PEAK_WIDTH = 0.08  # Å on each side, over which a parabola is fitted


def peak_of(curve: np.ndarray) -> tuple[float, float]:
    """Return its place and its height."""
    is_near = abs(_DISTANCES - _DISTANCES[np.convolve(curve, np.ones(3), "same").argmax()]) < _PEAK_WIDTH
    parabola = np.polyfit(_DISTANCES[is_near], curve[is_near], 2)
    place = -parabola[1] / (2 * parabola[0])
    return place, np.polyval(parabola, place)


class Reweighting:
    """A student's frames, weighted by exp(-(teacher's energy - student's) / kT), sample the teacher's distribution.

    Two separate runs of a sluggish liquid differ by several per cent through chance alone. Here that noise is shared.
    """

    def __init__(self, teacher: GPCalculator, pair: tuple[str, str], kelvin: float) -> None:
        self._teacher = teacher
        self._pair = pair
        self._kelvin = kelvin
        self._curves: list[np.ndarray] = []  # g(r) of each frame, but for a constant factor
        self._differences: list[float] = []  # of the energies, in eV

    def add(self, atoms: Atoms) -> None:
        """Take a frame of the student's run."""
        pairs = pairs_within(structure_of(atoms), REACH)
        is_first, is_second = (atoms.symbols == symbol for symbol in self._pair)
        counts, _ = np.histogram(pairs.distances[is_first[pairs.first] & is_second[pairs.second]], _BIN_EDGES)
        self._curves.append(counts / np.diff(_BIN_EDGES**3))
        self._differences.append(self._teacher.get_potential_energy(atoms.copy()) - atoms.get_potential_energy())

    def in_words(self) -> str:
        curves = np.array(self._curves)
        exponents = -np.array(self._differences) / (units.kB * self._kelvin)

        def compare(frames: np.ndarray) -> tuple[float, float]:
            place, height = peak_of(curves[frames].mean(axis=0))
            teachers_place, teachers_height = peak_of(softmax(exponents[frames]) @ curves[frames])
            return place - teachers_place, height / teachers_height - 1

        frames = np.arange(len(curves))
        shift, excess = compare(frames)
        # The jackknife: each block is left out in turn.
        without_one = [compare(np.delete(frames, block))[1] for block in np.array_split(frames, BLOCKS)]
        error = np.std(without_one) * np.sqrt(BLOCKS - 1)
        worth = 1 / np.square(softmax(exponents)).sum()
        return (
            f"Against its own frames, reweighted to the teacher: {excess:+.1%} ± {error:.1%} in height, and "
            f"{shift:+.3f} Å; the {len(frames):,} frames count as {worth:.0f}"
        )
