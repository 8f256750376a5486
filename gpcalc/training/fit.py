"""The epochs of a fit, its reference energies, and the choice of the best weights.

The reference energy of an element is fitted by least squares, unless the data has its isolated atom. Then it is
whatever gives that atom its energy. During training these stay fixed, and the isolated atoms join each batch.
"""

import math
from collections.abc import Collection, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.errors import ModelError
from gpcalc.learning.examples import Example, Values, Weights
from gpcalc.learning.loss import shares_in
from gpcalc.learning.optimiser import Optimiser
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import learn
from gpcalc.runtime.bars import with_bar_if_slow
from gpcalc.training.arguments import Recipe
from gpcalc.training.checkpoint import State
from gpcalc.training.lone_atoms import with_gaps_closed
from gpcalc.training.scores import Scores, warn_of_units

_FRAMES_AT_ONCE = 64  # that are evaluated in one request
_SAMPLED_BATCHES = 16  # that show which weights matter
_MOST_HARM = 1.5  # the factor by which closing the lone atoms' gaps may raise the loss
_GENTLY = 0.002  # a lone atom's weight once its gap is closed, beside the larger of the energy's and the forces'


class Final(NamedTuple):
    """The best weights with their last reference energies, and their results."""

    shifts: np.ndarray  # [atomic number], eV: all that is added to the base model's reference energies
    training: list[Values]
    validation: list[Values]


def batches_of(frames: int, recipe: Recipe, epoch: int) -> list[np.ndarray]:
    """Return the places of each batch's frames. Batches differ in size by at most one."""
    order = np.random.default_rng([recipe.seed, epoch]).permutation(frames)
    return np.array_split(order, math.ceil(frames / recipe.batch_size))


class Fit:
    """Turns one `State` into the next. It holds nothing that changes."""

    def __init__(
        self,
        engine: Engine,
        recipe: Recipe,
        training: Sequence[Example],
        validation: Sequence[Example],
        lone_atoms: Sequence[Example] = (),
    ) -> None:
        self.training = training
        self.validation = validation or training
        self.steps_per_epoch = math.ceil(len(training) / recipe.batch_size)
        self.steps = recipe.epochs * self.steps_per_epoch
        self._engine = engine
        self._recipe = recipe
        self._lone_atoms = lone_atoms
        self._lone_numbers = [int(atom.structure.numbers[0]) for atom in lone_atoms]
        self._batches = lru_cache(maxsize=1)(partial(batches_of, len(training), recipe))

    def start(self, weights: np.ndarray) -> State:
        """Evaluate the base model, and fit the reference energies."""
        on_training = self._evaluate(weights, self.training)
        on_validation = self._evaluate(weights, self.validation)
        warn_of_units(self.training, on_training)
        shifts = self._least_squares(on_training, fixed=())
        before = [
            self.scores(self.training, _shifted(self.training, on_training, shifts)),
            self.scores(self.validation, _shifted(self.validation, on_validation, shifts)),
        ]

        lone_weight = max(self._recipe.loss_weights.energy, self._recipe.loss_weights.forces)
        if self._lone_atoms:
            closed = self._closing_gaps(weights, shifts)
            if closed is None:  # the network must then learn the whole difference in the energies of atomisation
                shifts = self._reference_shifts(weights, on_training)
            else:
                weights = closed
                lone_weight *= _GENTLY
        first = self._validation_scores(weights, shifts)
        no_steps = np.empty(0)
        return State(
            Optimiser.starting(weights),
            shifts,
            np.array(lone_weight),
            weights,
            np.array(before),
            np.array([first]),
            no_steps,
        )

    def _closing_gaps(self, weights: np.ndarray, shifts: np.ndarray) -> np.ndarray | None:
        """Return weights with which these shifts suit the lone atoms too, unless that costs too much accuracy."""
        batches = [self._batch(0, index, shifts) for index in range(min(_SAMPLED_BATCHES, self.steps_per_epoch))]
        stiffness = np.zeros_like(weights)
        for batch in batches:
            stiffness += np.square(self._gradient(weights, batch, shares_in(batch, self._recipe.loss_weights))[1])
        closed = with_gaps_closed(self._engine, weights, _less(self._lone_atoms, shifts), stiffness)
        if closed is None:
            return None
        sample = [example for batch in batches for example in batch]
        before, after = (self.scores(sample, self._evaluate(own, sample)).loss for own in (weights, closed))
        return closed if after < _MOST_HARM * before else None

    def step(self, state: State) -> State:
        """Train on the next batch. At the end of an epoch, validate the averaged weights."""
        recipe = self._recipe
        epoch, index = divmod(state.optimiser.step, self.steps_per_epoch)
        batch = self._batch(epoch, index, state.shifts)
        shares = shares_in(batch, recipe.loss_weights)
        shares += [Weights(energy=float(state.lone_weight), forces=0, stress=0)] * len(self._lone_atoms)
        found, gradient = self._gradient(state.optimiser.weights, batch + _less(self._lone_atoms, state.shifts), shares)
        state = state._replace(
            optimiser=state.optimiser.after(gradient, recipe.learning_rate, self.steps),
            batch_losses=np.append(state.batch_losses, self.scores(batch, found[: len(batch)]).loss),
        )
        if index + 1 < self.steps_per_epoch:
            return state

        scores = self._validation_scores(state.optimiser.average, state.shifts)
        state = state._replace(validation=np.vstack([state.validation, scores]))
        return state._replace(best_weights=state.optimiser.average) if state.best_epoch == epoch + 1 else state

    def finish(self, state: State) -> Final:
        """Evaluate the best weights, and fit the reference energies to them."""
        on_training = self._evaluate(state.best_weights, self.training)
        on_validation = self._evaluate(state.best_weights, self.validation)
        shifts = self._reference_shifts(state.best_weights, on_training)
        return Final(
            shifts, _shifted(self.training, on_training, shifts), _shifted(self.validation, on_validation, shifts)
        )

    def scores(self, examples: Sequence[Example], found: Sequence[Values]) -> Scores:
        return Scores.of(examples, found, self._recipe.loss_weights)

    def _batch(self, epoch: int, index: int, shifts: np.ndarray) -> list[Example]:
        return _less([self.training[place] for place in self._batches(epoch)[index]], shifts)

    def _gradient(
        self, weights: np.ndarray, examples: Sequence[Example], shares: Sequence[Weights]
    ) -> tuple[list[Values], np.ndarray]:
        learned = learn.run(self._engine, weights, examples, shares)
        gradient = learned.gradient
        assert gradient is not None
        if not np.isfinite(gradient).all():
            raise ModelError(f"training has diverged in the batch with {examples[0].name}: lower the learning rate")
        return learned.found, gradient

    def _validation_scores(self, weights: np.ndarray, shifts: np.ndarray) -> Scores:
        shifts = shifts.copy()
        shifts[self._lone_numbers] = self._lone_shifts(weights)
        return self.scores(self.validation, _shifted(self.validation, self._evaluate(weights, self.validation), shifts))

    def _evaluate(self, weights: np.ndarray, examples: Sequence[Example]) -> list[Values]:
        found: list[Values] = []
        for places in with_bar_if_slow(len(examples), _FRAMES_AT_ONCE, "Evaluating", "frame"):
            found += learn.run(self._engine, weights, examples[places.start : places.stop]).found
        for example, values in zip(examples, found, strict=True):
            if not (math.isfinite(values.energy) and np.isfinite(values.forces).all()):
                raise ModelError(f"the model gives an energy or force that is not finite for {example.name}")
        return found

    def _lone_shifts(self, weights: np.ndarray) -> list[float]:
        pairs = zip(self._lone_atoms, self._evaluate(weights, self._lone_atoms), strict=True)
        return [atom.labels.energy - values.energy for atom, values in pairs]

    def _reference_shifts(self, weights: np.ndarray, on_training: Sequence[Values]) -> np.ndarray:
        """Return the shifts that give the lone atoms their energies, and fit those of the other elements."""
        shifts = np.zeros(ATOMIC_NUMBERS)
        shifts[self._lone_numbers] = self._lone_shifts(weights)
        return shifts + self._least_squares(_shifted(self.training, on_training, shifts), fixed=self._lone_numbers)

    def _least_squares(self, found: Sequence[Values], fixed: Collection[int]) -> np.ndarray:
        """Return the shifts that best fit the energies per atom. Where the data leaves a choice, they are least."""
        counts = np.array([_counts(example) for example in self.training], float)
        counts[:, list(fixed)] = 0
        errors = [example.labels.energy - values.energy for example, values in zip(self.training, found, strict=True)]
        factors = np.array([math.sqrt(example.weights.energy) / example.atoms for example in self.training])
        return np.linalg.lstsq(factors[:, None] * counts, factors * errors, rcond=1e-9)[0]


def _less(examples: Sequence[Example], shifts: np.ndarray) -> list[Example]:
    """Return the examples with the shifts taken out of their labels."""
    labels = _shifted(examples, [example.labels for example in examples], -shifts)
    return [example._replace(labels=own) for example, own in zip(examples, labels, strict=True)]


def _counts(example: Example) -> np.ndarray:
    return np.bincount(example.structure.numbers, minlength=ATOMIC_NUMBERS)


def _shifted(examples: Sequence[Example], found: Sequence[Values], shifts: np.ndarray) -> list[Values]:
    pairs = zip(examples, found, strict=True)
    return [values._replace(energy=values.energy + _counts(example) @ shifts) for example, values in pairs]
