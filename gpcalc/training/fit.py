"""The epochs of a fit, its reference energies, and the choice of the best weights.

An element's reference energy is set in one of two ways. If the data has its isolated atom, the ranks shift it on every
step, so that a lone atom has just that energy. The others are fitted by least squares, before and after training.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpcalc.domain.conventions import ATOMIC_NUMBERS
from gpcalc.errors import ModelError
from gpcalc.learning.examples import Example, Values
from gpcalc.learning.loss import shares_in
from gpcalc.learning.optimiser import Optimiser
from gpcalc.pool.engine import Engine
from gpcalc.pool.jobs import learn
from gpcalc.runtime.bars import with_bar_if_slow
from gpcalc.training.arguments import Recipe
from gpcalc.training.checkpoint import State
from gpcalc.training.scores import Scores, warn_of_units

_FRAMES_AT_ONCE = 64  # that are evaluated in one request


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
        lone_energies: dict[int, float],
    ) -> None:
        self.training = training
        self.validation = validation or training
        self.steps_per_epoch = math.ceil(len(training) / recipe.batch_size)
        self.steps = recipe.epochs * self.steps_per_epoch
        self._engine = engine
        self._recipe = recipe
        self._lone_energies = lone_energies
        self._batches = lru_cache(maxsize=1)(partial(batches_of, len(training), recipe))

    def start(self, weights: np.ndarray) -> State:
        """Evaluate the base model, and fit the reference energies."""
        on_training, _ = self._evaluate(weights, self.training, {})
        on_validation, _ = self._evaluate(weights, self.validation, {})
        warn_of_units(self.training, on_training)
        # The base model is judged with the reference energies that suit it best.
        all_fitted = self._least_squares(on_training, fixed=())
        before = [
            self.scores(self.training, _shifted(self.training, on_training, all_fitted)),
            self.scores(self.validation, _shifted(self.validation, on_validation, all_fitted)),
        ]
        _, of_lone_atoms = self._evaluate(weights, self.training[:1], self._lone_energies)
        shifts = self._least_squares(_shifted(self.training, on_training, of_lone_atoms), fixed=self._lone_energies)
        first = self.scores(self.validation, _shifted(self.validation, on_validation, shifts + of_lone_atoms))
        return State(Optimiser.starting(weights), shifts, weights, np.array(before), np.array([first]), np.empty(0))

    def step(self, state: State) -> State:
        """Train on the next batch. At the end of an epoch, validate the averaged weights."""
        recipe = self._recipe
        epoch, index = divmod(state.optimiser.step, self.steps_per_epoch)
        batch = [self.training[place] for place in self._batches(epoch)[index]]
        less_shifts = _shifted(batch, [example.labels for example in batch], -state.shifts)
        batch = [example._replace(labels=labels) for example, labels in zip(batch, less_shifts, strict=True)]

        shares = shares_in(batch, recipe.loss_weights)
        outcome = learn.run(self._engine, state.optimiser.weights, batch, self._lone_energies, shares)
        assert outcome.gradient is not None
        if not np.isfinite(outcome.gradient).all():
            raise ModelError(
                f"training has diverged in epoch {epoch + 1}, near {batch[0].name}: lower the learning rate"
            )
        state = state._replace(
            optimiser=state.optimiser.after(outcome.gradient, recipe.learning_rate, self.steps),
            batch_losses=np.append(state.batch_losses, self.scores(batch, outcome.found).loss),
        )
        return self._validated(state) if index + 1 == self.steps_per_epoch else state

    def _validated(self, state: State) -> State:
        found, _ = self._evaluate(state.optimiser.average, self.validation, self._lone_energies)
        scores = self.scores(self.validation, _shifted(self.validation, found, state.shifts))
        state = state._replace(validation=np.vstack([state.validation, scores]))
        is_best = state.best_epoch == len(state.validation) - 1
        return state._replace(best_weights=state.optimiser.average) if is_best else state

    def finish(self, state: State) -> Final:
        """Evaluate the best weights, and fit the reference energies to them."""
        on_training, of_lone_atoms = self._evaluate(state.best_weights, self.training, self._lone_energies)
        on_validation, _ = self._evaluate(state.best_weights, self.validation, self._lone_energies)
        shifts = self._least_squares(on_training, fixed=self._lone_energies)
        return Final(
            shifts + of_lone_atoms,
            _shifted(self.training, on_training, shifts),
            _shifted(self.validation, on_validation, shifts),
        )

    def scores(self, examples: Sequence[Example], found: Sequence[Values]) -> Scores:
        return Scores.of(examples, found, self._recipe.loss_weights)

    def _evaluate(
        self, weights: np.ndarray, examples: Sequence[Example], lone_energies: dict[int, float]
    ) -> tuple[list[Values], np.ndarray]:
        """Return the results, and the shifts that the lone atoms have put into them."""
        found: list[Values] = []
        for places in with_bar_if_slow(list(_ranges(len(examples))), "Evaluating", "frame"):
            outcome = learn.run(self._engine, weights, examples[places.start : places.stop], lone_energies)
            found += outcome.found
        for example, values in zip(examples, found, strict=True):
            if not (math.isfinite(values.energy) and np.isfinite(values.forces).all()):
                raise ModelError(f"the model gives an energy or force that is not finite for {example.name}")
        return found, outcome.shifts

    def _least_squares(self, found: Sequence[Values], fixed: Collection[int]) -> np.ndarray:
        """Return the shifts that best fit the energies per atom. Where the data leaves a choice, they are least."""
        counts = np.array([_counts(example) for example in self.training], float)
        counts[:, list(fixed)] = 0
        errors = [example.labels.energy - values.energy for example, values in zip(self.training, found, strict=True)]
        factors = np.array([math.sqrt(example.weights.energy) / example.atoms for example in self.training])
        return np.linalg.lstsq(factors[:, None] * counts, factors * errors, rcond=1e-9)[0]


def _ranges(count: int) -> Iterator[range]:
    return (range(start, min(start + _FRAMES_AT_ONCE, count)) for start in range(0, count, _FRAMES_AT_ONCE))


def _counts(example: Example) -> np.ndarray:
    return np.bincount(example.structure.numbers, minlength=ATOMIC_NUMBERS)


def _shifted(examples: Sequence[Example], found: Sequence[Values], shifts: np.ndarray) -> list[Values]:
    pairs = zip(examples, found, strict=True)
    return [values._replace(energy=values.energy + _counts(example) @ shifts) for example, values in pairs]
