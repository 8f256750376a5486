"""A new student for some labelled frames, its training, and the range of its errors."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols, covalent_radii

from gpcalc.calculator import structure_of
from gpcalc.distillation.sampling import AS_ASKED, GIVEN, HARSH
from gpcalc.distillation.timetable import Timetable
from gpcalc.domain.bonds import pairs_within
from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.errors import ModelError
from gpcalc.learning.examples import Example, Values, Weights
from gpcalc.learning.loss import shares_in
from gpcalc.learning.soap import Soap
from gpcalc.motion.differences import lengths_of
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import learn
from gpcalc.students.design import Design, Layer
from gpcalc.students.file import Student

# The network's mean energy wanders from step to step. Holding it disturbs the forces, and can make training diverge.
# So only slopes are learnt, and the reference energies are fitted at the end.
LOSS_WEIGHTS = Weights(energy=0.0, forces=1.0, stress=2.0)
_CHANCES = {AS_ASKED: 2, GIVEN: 8}  # that a frame is drawn; that of the other kinds is one

_LAYERS = (Layer(harmonics=2, messages=2, outputs=1, correlation=3), Layer(1, 1, 0, 3))
_CUTOFFS = (4.0, 4.5, 5.0, 5.5, 6.0)  # Å; it is the longest that keeps to the next two bounds
_MOST_NEIGHBOURS = 60
_CORE_SHARE = 0.88  # of the shortest distance that a pair has had: its core must leave the data alone
_WIDEST_CORE = 1.5  # times the sum of the covalent radii
_FRAMES_FOR_CORES = 40

_LEARNING_RATE = 0.08
_SHARE_AT_FULL_RATE = 0.25  # of all training; the rate then falls straight to zero
_WARM_UP = 30  # steps
_AVERAGED = 25  # steps: the time constant of the average of the weights
_LEAST_STEPS = 3  # in a stage
_ATOMS_PER_RANK = 200  # in a batch
_MOST_FRAMES_PER_RANK = 6

_ATOMS_FOR_LIMITS = 300_000  # at most, and
_FRAMES_FOR_LIMITS = 1500
_MARGIN = 1.25  # on the largest error that training has seen, since a long run has many more chances
_LEAST_LIMIT = 0.02  # eV/Å


def example_of(frame: Atoms) -> Example:
    results = frame.calc.results
    structure = structure_of(frame)
    labels = Values(results["energy"], results["forces"], results.get("stress") if structure.volume else None)
    return Example("a sampled frame", structure, labels)


def new_student(
    frames: Sequence[Atoms], elements: Sequence[int], teachers_cutoff: float, rng: np.random.Generator
) -> Student:
    """Choose the cutoff, the cores and the reference energies for these frames, and draw the weights."""
    first = structure_of(frames[0])
    distances = pairs_within(first, _CUTOFFS[-1]).distances
    cutoffs = [min(cutoff, teachers_cutoff) for cutoff in _CUTOFFS]
    neighbours = {cutoff: np.count_nonzero(distances < cutoff) / len(first.numbers) for cutoff in cutoffs}
    cutoff = max([cutoffs[0], *(cutoff for cutoff in cutoffs if neighbours[cutoff] <= _MOST_NEIGHBOURS)])
    design = Design(
        tuple(elements), cutoff, channels=16, layers=_LAYERS, basis_size=12, radial_sizes=(32,), readout_size=16
    )

    examples = [example_of(frame) for frame in frames]
    shifts = _fitted_shifts(examples, [example.labels.energy for example in examples], elements)
    weights = np.concatenate(list(design.first_weights(rng).values()), axis=None)
    return Student(design, 4 * max(neighbours[cutoff], 1), _cores(frames, elements, cutoff), shifts, weights)


def _cores(frames: Sequence[Atoms], elements: Sequence[int], cutoff: float) -> list[list[float]]:
    shortest = np.full((ATOMIC_NUMBERS, ATOMIC_NUMBERS), cutoff)
    thermal = [frame for frame in frames if _is_thermal(frame)] or frames
    for frame in thermal[:: len(thermal) // _FRAMES_FOR_CORES + 1]:
        pairs = pairs_within(structure_of(frame), cutoff)
        np.minimum.at(shortest, (frame.numbers[pairs.first], frame.numbers[pairs.second]), pairs.distances)
    cores = []
    for first, second in itertools.combinations_with_replacement(elements, 2):
        widest = _WIDEST_CORE * (covalent_radii[first] + covalent_radii[second])
        cores.append([first, second, float(min(_CORE_SHARE * shortest[first, second], widest))])
    return cores


def _is_thermal(frame: Atoms) -> bool:
    return frame.info.get("sampling") in (AS_ASKED, HARSH)


def _fitted_shifts(examples: Sequence[Example], energies: Sequence[float], elements: Sequence[int]) -> np.ndarray:
    """Return an energy for each element, so that their sums best fit these energies of the examples."""
    atoms = np.array([example.atoms for example in examples])
    counts = [np.bincount(example.structure.numbers, minlength=ATOMIC_NUMBERS)[list(elements)] for example in examples]
    return np.linalg.lstsq(counts / atoms[:, None], energies / atoms, rcond=1e-6)[0]


class School:
    """Trains one student. A learning rate that follows the clock lets it end on time on any machine.

    Attributes:
        student: With its averaged weights.
        errors: For each step, the run's seconds and the RMS error of the batch's forces in eV/Å.
    """

    def __init__(self, student: Student, is_new: bool, errors: list[list[float]], rng: np.random.Generator) -> None:
        self.student = student
        self.errors = errors
        self._rate = _LEARNING_RATE if is_new else _LEARNING_RATE / 2
        self._weights = student.weights.astype(float)
        self._soap = Soap(list(student.design.shapes().values()))
        self._rng = rng

    def train(self, engine: Engine, frames: Sequence[Atoms], timetable: Timetable) -> Iterator[None]:
        """Make steps until the stage is over, and yield after each. The engine's model must be a recent `student`."""
        examples = [example_of(frame) for frame in frames]
        learn.begin(engine)
        atoms = np.mean([example.atoms for example in examples])
        per_rank = min(math.ceil(_ATOMS_PER_RANK / atoms - 0.5) or 1, _MOST_FRAMES_PER_RANK)
        batch_size = 1 if atoms > learn.MOST_ATOMS_KEPT_WHOLE else max(per_rank * len(engine.report.ranks), 2)
        chances = np.array([_CHANCES.get(frame.info.get("sampling"), 1) for frame in frames])
        chances = chances / chances.sum()

        for step in itertools.count():
            if step >= _LEAST_STEPS and timetable.seconds_left() <= 0:
                return
            batch = [examples[place] for place in self._rng.choice(len(examples), batch_size, p=chances)]
            weights = self._weights.astype(engine.settings.dtype)
            learned = learn.run(engine, weights, batch, shares_in(batch, LOSS_WEIGHTS))
            assert learned.gradient is not None
            if not np.isfinite(learned.gradient).all():
                raise ModelError("the student's training has diverged: try another seed, or a lower temperature")
            pairs = list(zip(batch, learned.found, strict=True))
            self._step(learned.gradient, timetable.share_of_training())
            squares = np.mean([np.square(found.forces - example.labels.forces).mean() for example, found in pairs])
            self.errors.append([timetable.elapsed(), math.sqrt(squares)])
            yield

    def _step(self, gradient: np.ndarray, progress: float) -> None:
        direction = self._soap.direction(gradient)
        steps = self._soap.steps
        rate = self._rate * min(steps / _WARM_UP, 1) * min((1 - progress) / (1 - _SHARE_AT_FULL_RATE), 1)
        self._weights = self._weights - rate * direction
        average = self.student.weights
        share = 1 / min(1 + len(self.errors) / 20, _AVERAGED)
        self.student = self.student._replace(weights=average + share * (self._weights - average))

    def graduate(self, engine: Engine, frames: Sequence[Atoms]) -> tuple[Student, dict[str, float]]:
        """Return the student with its reference energies refitted, and the range of each element's errors in eV/Å."""
        student = self.student
        thermal = [frame for frame in frames if _is_thermal(frame)] or frames
        stride = 1 + max(sum(map(len, thermal)) // _ATOMS_FOR_LIMITS, len(thermal) // _FRAMES_FOR_LIMITS)
        examples = [example_of(frame) for frame in thermal[::stride]]
        found = learn.run(engine, student.weights.astype(engine.settings.dtype), examples).found
        pairs = list(zip(examples, found, strict=True))

        elements = student.design.elements
        too_low = [example.labels.energy - values.energy for example, values in pairs]
        student = student._replace(shifts=student.shifts + _fitted_shifts(examples, too_low, elements))
        numbers = np.concatenate([example.structure.numbers for example in examples])
        errors = np.concatenate([lengths_of(values.forces - example.labels.forces) for example, values in pairs])
        limits = {}
        for number in elements:
            own = errors[numbers == number] if number in numbers else errors
            limits[chemical_symbols[number]] = max(_MARGIN * float(own.max()), _LEAST_LIMIT)
        return student, limits
