"""The physics suite that gpcalc's own models pass, for any model.

Each check is a generator that computes something in two ways which must agree, and yields the two results. It stops at
its first disagreement, but the other checks still run, so that one error names all that is wrong with a model.
"""

import warnings
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from scipy.spatial.transform import Rotation

from gpcalc.calculator import GPCalculator
from gpcalc.domain.conventions import VOIGT
from gpcalc.errors import GPCalcError, GPCalcWarning, ModelError

__all__ = ["check_model"]

_EXACT = 1e-8  # the tolerance for results that differ by float64 rounding alone
_APPROXIMATE = 1e-5  # the tolerance for finite differences, and across the cutoff
_STEP = 2e-5  # of a finite difference, in Å or as a strain
_BESIDE_CUTOFF = 1e-9  # Å

_COMMON_ELEMENTS = (8, 14, 29)  # O, Si and Cu, which the default structure prefers
_GRID = (6, 2, 2)  # of the default structure's atoms; it is long, so that three ranks each get a slab

# What a failure of each check suggests.
_ADVICE = {
    "symmetry": "Use edge vectors through invariants, and never atoms' order.",
    "finite differences": "Is some part detached from autograd, or not smooth?",
    "smooth cutoff": "Each edge's effect and its slope must vanish at the cutoff.",
    "lone atoms": "An atom may have no edges, and a rank no atoms.",
    "rank count": (
        "Did it forget an exchange? Rows computed for owned atoms must pass through graph.exchange before "
        "graph.senders indexes them, and sums over atoms through graph.sum."
    ),
    "skin": "Results must not depend on ghosts that no edge uses, nor on edges' order.",
}

Results = dict[str, np.ndarray]  # by ASE's name for the property


class _Comparison(NamedTuple):
    """Results that must agree. Only the properties in `expected` are compared."""

    subject: str  # begins the sentence that reports a failure
    found: Results
    expected: Results
    tolerance: float  # a share of the largest expected magnitude, or of one if that is smaller


_Check = Generator[_Comparison, None, None]


def check_model(model: Any, atoms: Atoms | None = None, **arguments: Any) -> None:
    """Check that a model obeys the physics of a potential, and gives the same results on any number of ranks.

    It runs the model in float64, on pools of one to three ranks, and makes these checks:

    - **symmetry**: moving, turning or reordering the atoms changes the results as it should.
    - **finite differences**: the forces and the stress are the derivatives of the energy.
    - **smooth cutoff**: neither energies nor forces jump as a neighbour crosses the cutoff.
    - **lone atoms**: an atom with no neighbours has a finite energy and feels no force.
    - **rank count**: three ranks agree with one, even if one of them has no atoms.
    - **skin**: neighbour lists that are kept between steps change nothing.

    Args:
        model: Anything that `GPCalculator` takes as its model.
        atoms: A small structure that suits the model, with any `info` that it needs. The default is 24 disordered
            atoms of up to three of the model's elements, in a skewed cell.
        **arguments: Further arguments for `GPCalculator`, such as `head`.

    Raises:
        ModelError: If the model fails any check. The message names every one that it fails, with the likely cause.
    """
    with (
        _calculator(model, arguments, workers=1, skin=0) as calc,
        warnings.catch_warnings(action="ignore", category=GPCalcWarning),
    ):
        ready = calc._engine.start()
        atoms = _disordered(ready.elements, ready.cutoff) if atoms is None else atoms.copy()
        suite = _Suite(calc, ready.cutoff, atoms)
        outcomes = [
            _first_failure("symmetry", suite.symmetry()),
            _first_failure("finite differences", suite.derivatives()),
            _first_failure("smooth cutoff", suite.cutoff()),
            _first_failure("lone atoms", suite.lone_atoms()),
        ]
        rank_failure = _first_failure("rank count", suite.ranks(model, arguments))
        outcomes.append(rank_failure)
        if rank_failure is None:  # the skin is checked on two ranks, so it would fail for the same cause
            outcomes.append(_first_failure("skin", suite.skin(model, arguments)))

    failures = [outcome for outcome in outcomes if outcome is not None]
    if failures:
        heading = f"{calc.parameters['model']} fails {len(failures)} of gpcalc's checks:"
        raise ModelError("\n".join([heading, *failures]))


def _calculator(model: Any, arguments: dict[str, Any], workers: int, skin: float) -> GPCalculator:
    """Make a calculator with the user's arguments, except for those that the checks depend on."""
    settings = dict(arguments)
    settings.update(workers=workers, threads=1, skin=skin, dtype="float64")
    return GPCalculator(model, **settings)


def _first_failure(name: str, check: _Check) -> str | None:
    """Run a check until it fails, and return a line that says how. Return None if it passes."""
    try:
        for comparison in check:
            disagreement = _disagreement(comparison)
            if disagreement is not None:
                return f"- {name}: {disagreement}. {_ADVICE[name]}"
    except GPCalcError as error:
        return f"- {name}: it raised an error. {_ADVICE[name]}\n{error}"
    finally:
        check.close()  # it may hold a pool
    return None


def _disagreement(comparison: _Comparison) -> str | None:
    """Describe the first property that differs by more than the tolerance, if any does."""
    for name, expected in comparison.expected.items():
        error = np.max(abs(comparison.found[name] - expected), initial=0)
        size = np.max(abs(expected), initial=1)
        if not error <= comparison.tolerance * size:  # written so that NaN fails too
            return f"{comparison.subject}, the error in {name} is {error:.2g}"
    return None


def _disordered(elements: tuple[int, ...], cutoff: float) -> Atoms:
    """Make a periodic structure with no symmetry: random elements near the points of a skewed grid."""
    rng = np.random.default_rng(0)
    common = [number for number in elements if number in _COMMON_ELEMENTS]
    others = [number for number in elements if number not in _COMMON_ELEMENTS]
    chosen = (common + others)[:3]

    spacing = min(2.2, 0.6 * cutoff)  # Å: about a bond's length, and well within the cutoff
    basis = spacing * np.array([[1, 0, 0], [0.1, 1, 0], [-0.1, 0.15, 1]])
    grid_points = np.array(list(np.ndindex(_GRID)))
    scattered = grid_points + rng.uniform(-0.1, 0.1, grid_points.shape)
    numbers = rng.choice(chosen, len(grid_points))
    return Atoms(numbers, positions=scattered @ basis, cell=np.diag(_GRID) @ basis, pbc=True)


def _results(calc: GPCalculator, atoms: Atoms) -> Results:
    """Compute the atoms' energies and forces, and the stress if the cell has a volume."""
    names = ["energies", "forces"]
    if atoms.cell.rank == 3:
        names.append("stress")
    return {name: calc.get_property(name, atoms) for name in names}


class _Suite:
    """The checks of one model on one structure. `calc` has a single rank and no skin, and is what others must match."""

    def __init__(self, calc: GPCalculator, cutoff: float, atoms: Atoms) -> None:
        self._calc = calc
        self._cutoff = cutoff
        self._bond_length = min(2, cutoff / 2)  # Å
        self._atoms = atoms
        self._original = _results(calc, atoms)
        self._rng = np.random.default_rng(1)

    def _deformed(self, matrix: np.ndarray, displacements: np.ndarray | float = 0.0) -> Atoms:
        """Copy the structure, apply a [3, 3] matrix to its atoms and its cell, and then displace the atoms."""
        atoms = self._atoms.copy()
        atoms.positions = atoms.positions @ matrix + displacements
        atoms.cell = atoms.cell.array @ matrix
        return atoms

    def _cluster(self, *positions: tuple[float, float, float]) -> Atoms:
        """Put the structure's first few elements at these positions, with no cell."""
        numbers = np.resize(self._atoms.numbers, len(positions))
        return Atoms(numbers, positions=positions, info=self._atoms.info)

    def symmetry(self) -> _Check:
        """Translate, rotate and reorder the atoms. The shift and the rotation are arbitrary."""
        energies = self._original["energies"]
        forces = self._original["forces"]
        order = self._rng.permutation(len(self._atoms))

        found = _results(self._calc, self._deformed(np.eye(3), displacements=np.array([3.3, -17.1, 0.4])))
        yield _Comparison("after a translation", found, self._original, _EXACT)

        rotation = Rotation.from_rotvec([0.4, -1.1, 0.7]).as_matrix()
        found = _results(self._calc, self._deformed(rotation))
        expected = {"energies": energies, "forces": forces @ rotation}
        yield _Comparison("after a rotation", found, expected, _EXACT)

        found = _results(self._calc, self._atoms[order])
        expected = {"energies": energies[order], "forces": forces[order]}
        yield _Comparison("after reordering the atoms", found, expected, _EXACT)

    def derivatives(self) -> _Check:
        """Compare the forces along three random directions, and the stress, with central differences of the energy."""
        no_strain = np.zeros((3, 3))
        for direction in self._rng.normal(size=(3, len(self._atoms), 3)):
            direction /= np.linalg.norm(direction)
            found = {"forces": (self._original["forces"] * direction).sum()}
            expected = {"forces": -self._energy_slope(no_strain, direction)}
            yield _Comparison("along a random direction", found, expected, _APPROXIMATE)

        if "stress" in self._original:
            slopes = []
            for first_axis, second_axis in VOIGT:
                strain = np.zeros((3, 3))
                strain[first_axis, second_axis] += 0.5
                strain[second_axis, first_axis] += 0.5
                slopes.append(self._energy_slope(strain, direction=0.0))
            expected = {"stress": np.array(slopes) / self._atoms.cell.volume}
            yield _Comparison("under strain", self._original, expected, _APPROXIMATE)

    def _energy_slope(self, strain: np.ndarray, direction: np.ndarray | float) -> np.ndarray:
        """Return dE/dt by a central difference, as the cell is strained by t·strain and atoms move by t·direction."""

        def energies_at(step: float) -> np.ndarray:
            atoms = self._deformed(np.eye(3) + step * strain, displacements=step * direction)
            return self._calc.get_property("energies", atoms)

        # Subtracting atom by atom loses fewer digits than subtracting the totals.
        changes = energies_at(_STEP) - energies_at(-_STEP)
        return changes.sum() / (2 * _STEP)

    def cutoff(self) -> _Check:
        """Move a neighbour across the cutoff of an atom that has no other neighbour, and of one that has."""
        partners = {"a lone atom": [], "a bonded atom": [(-self._bond_length, 0.3, 0.0)]}
        for subject, others in partners.items():
            inside = _results(self._calc, self._cluster((0, 0, 0), (self._cutoff - _BESIDE_CUTOFF, 0, 0), *others))
            outside = _results(self._calc, self._cluster((0, 0, 0), (self._cutoff + _BESIDE_CUTOFF, 0, 0), *others))
            # The jump is compared with zero, or large constant energies of the elements would widen the tolerance.
            found = {"energies": inside["energies"] - outside["energies"], "forces": inside["forces"]}
            expected = {"energies": np.zeros(1), "forces": outside["forces"]}
            yield _Comparison(f"as a neighbour of {subject} crosses it", found, expected, _APPROXIMATE)

    def lone_atoms(self) -> _Check:
        """Beyond the cutoff, two atoms must not notice how far apart they are."""
        near = self._cluster((0, 0, 0), (1.1 * self._cutoff, 0, 0))
        far = self._cluster((0, 0, 0), (7 * self._cutoff, 0, 0))
        no_force = np.zeros(3)
        expected = {"energies": _results(self._calc, far)["energies"], "forces": no_force}
        yield _Comparison("for two atoms beyond the cutoff", _results(self._calc, near), expected, _EXACT)
        yield _Comparison("for a single atom", _results(self._calc, near[:1]), {"forces": no_force}, _EXACT)

    def ranks(self, model: Any, arguments: dict[str, Any]) -> _Check:
        """Compare three ranks with one, on the structure and on two atoms, which leave a rank empty."""
        pair = self._cluster((0, 0, 0), (self._bond_length, 0, 0))
        with _calculator(model, arguments, workers=3, skin=0) as calc:
            yield _Comparison("on three ranks against one", _results(calc, self._atoms), self._original, _EXACT)
            yield _Comparison("with an empty rank", _results(calc, pair), _results(self._calc, pair), _EXACT)

    def skin(self, model: Any, arguments: dict[str, Any]) -> _Check:
        """Compare two ranks that keep their lists with one that does not, as the atoms move a little."""
        with _calculator(model, arguments, workers=2, skin=1.5) as calc:
            for size in (0.0, 0.05, 0.1):  # Å, well within the skin
                displacements = self._rng.uniform(-size, size, (len(self._atoms), 3))
                atoms = self._deformed(np.eye(3), displacements)
                found = _results(calc, atoms)
                expected = _results(self._calc, atoms)
                yield _Comparison("with skin=1.5 against skin=0", found, expected, _EXACT)
