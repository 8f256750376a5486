"""The advance job: have the ranks move the atoms for many steps, and keep the last step that they have all reported."""

import copy
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpcalc.domain.elements import check_elements
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure, cell_volume, list_briefly
from gpcalc.errors import ExplosionError
from gpcalc.motion.balance import Balance
from gpcalc.motion.deviations import Threshold
from gpcalc.motion.differences import Alarm
from gpcalc.motion.explosion import Explosion
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.state import LISTED_POSITIONS, POSITIONS
from gpcalc.motion.system import Bodies, System
from gpcalc.pool.budget import Sizes
from gpcalc.pool.client import Client
from gpcalc.pool.engine import Engine
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.jobs import inner, merge, rebuild, step
from gpcalc.pool.jobs.inner import InnerModel
from gpcalc.pool.long_round import Listener
from gpcalc.pool.point import Point
from gpcalc.protocol.messages import Advance, Advanced, Place, Progress, Reached, Reply, Saving
from gpcalc.runtime.signals import Interrupts

# The ranks send a recovery point every ten steps, which keeps its cost small, but within these bounds on the time.
SAVING = Saving(steps=10, least_seconds=3.0, most_seconds=30.0)

_LONGEST_REQUEST = 600.0  # seconds; the report and the ranks' warnings are brought up to date when a request ends
_SECONDS_ON_TRIAL = 0.5  # a pool that replaces a lost one has proved itself once it has made steps for so long


class Nesting(NamedTuple):
    """The inner model of a journey, and who hears of the differences between its forces and the outer model's."""

    model: InnerModel
    alarm: Callable[[], Alarm]  # is asked before each request, which then ends at a step that raises it
    on_rows: Callable[[np.ndarray], None]  # gets those of each step that is reached, perhaps twice
    on_stop: Callable[[Point, np.ndarray], None]  # gets the point where a request has ended, and each atom's difference


class Scrutiny(NamedTuple):
    """Who hears of the deviations of a committee's forces. The fields are as in `Nesting`."""

    thresholds: Callable[[], Sequence[Threshold]]
    on_rows: Callable[[np.ndarray], None]
    on_stop: Callable[[Point], None]  # it may raise


class Journey:
    """Takes some atoms from one point to a later step. However that ends, `point` is the latest that is known.

    Attributes:
        point: Where the atoms are.
        on_progress: If it is set, it is called about twice a second with a step and its kinetic energy.
        step_offset: What the user's count of the steps is ahead of the point's. Errors add it.
        nesting: It must be set if the recipe has an inner model.
        scrutiny: It may be set if the model is a committee.
    """

    def __init__(
        self, engine: Engine, recipe: Recipe, system: System, bodies: Bodies, info: Mapping[str, Any], point: Point
    ) -> None:
        self.point = point
        self.on_progress: Callable[[int, float], None] | None = None
        self.step_offset = 0
        self.nesting: Nesting | None = None
        self.scrutiny: Scrutiny | None = None
        self._engine = engine
        self._recipe = recipe
        self._system = system
        self._bodies = bodies
        self._info = info
        self._attempts = 0  # in the current call of `Engine.run`

    def run(self, last_step: int, deadline: float, interrupts: Interrupts) -> None:
        """Go on to `last_step`, or for at least one step and until `time.monotonic` has passed `deadline`.

        The point then has its results.

        Raises:
            ExplosionError: If a step goes wrong. The point is the one before it.
            InputError: If the structure cannot be used, or does not fit in memory.
            WorkerError: If a rank raises, or pools fail again and again with no step in between.
        """
        first_step = self.point.common.step
        while True:
            self._attempts = 0
            self._engine.run(partial(self._attempt, last_step=last_step, deadline=deadline, interrupts=interrupts))
            reached = self.point.common.step
            if reached >= last_step or (reached > first_step and time.monotonic() >= deadline):
                return

    def _attempt(self, client: Client, last_step: int, deadline: float, interrupts: Interrupts) -> None:
        """Make one request of the ranks, after giving them the atoms if they do not hold them."""
        self._attempts += 1
        info = client.declared_info(self._info)
        if self.nesting is not None:
            inner_keys = inner.run(client, self.nesting.model).info_keys
            info |= {key: self._info[key] for key in inner_keys if key in self._info}
        if self.point.common.step < last_step or not self._fits(client):
            self._divide_if_due(client)
        if not self._is_held(client, info):
            self._place(client)
        elif self.point.common.step >= last_step:
            return
        merge.run(client, self._system.composition, info, with_inner=self.nesting is not None)

        seconds = min(deadline - time.monotonic(), _LONGEST_REQUEST)
        if self._attempts > 1:  # the engine counts failures until an attempt returns, so a long run must return soon
            seconds = min(seconds, _SECONDS_ON_TRIAL)
        alarm = None if self.nesting is None else self.nesting.alarm()
        thresholds = () if self.scrutiny is None else self.scrutiny.thresholds()
        request = Advance(last_step, seconds, SAVING, self.on_progress is not None, info, alarm, thresholds)
        ranks = len(client.pool.ranks)
        listener = Listener(interrupts, partial(self._hear, [deque() for _ in range(ranks)]))

        client.moving = None
        started = time.perf_counter()
        with interrupts.held():
            replies = client.ask([request] * ranks, timed=True, make_round=listener.make_round)
            answers: list[Advanced] = [reply.body for reply in replies]
            self._take_last_point(answers)
            self._book(replies, time.perf_counter() - started)
            reports = [answer.reached for answer in answers if answer.reached is not None]
            self._pass_on_rows(reports)
        if listener.interruption is not None:
            raise listener.interruption
        explosions = [answer.explosion for answer in answers if answer.explosion is not None]
        if explosions:
            raise self._explosion_error(explosions, at_start=answers[0].reached is None)
        self._warn_of_close_pair(reports)
        if answers[0].rebuilds:
            rebuild.check_room(client, self._system.atoms, [answer.sizes for answer in answers if answer.sizes])
        client.moving = (self.point, self._recipe, copy.deepcopy(info))
        if self.nesting is not None:
            assert self.point.layout is not None
            lengths = [answer.differences for answer in answers if answer.differences is not None]
            with interrupts.held():  # it may write a frame
                self.nesting.on_stop(self.point, self.point.layout.to_caller_order(lengths))
        if self.scrutiny is not None:
            with interrupts.held():
                self.scrutiny.on_stop(self.point)

    def _fits(self, client: Client) -> bool:
        """Say whether the point's atoms are divided between as many ranks as this pool has."""
        return self.point.layout is not None and len(self.point.layout.owned) == len(client.pool.ranks)

    def _divide_if_due(self, client: Client) -> None:
        """Give the point a new layout, if it has none for this pool or the ranks have found its own spent."""
        point = self.point
        ranks = len(client.pool.ranks)
        weights = None
        if self._fits(client):
            # Without results there are no weights. The ranks then end the request at once, and so send them.
            if not point.common.balance.is_spent(ranks) or point.evaluation is None:
                return
            weights = point.evaluation.work_per_atom()

        client.budget.check_step(Sizes(self._system.atoms, ghosts=0, edges=0))
        positions = point.arrays[POSITIONS]
        structure = Structure(self._bodies.numbers, positions.whole(), point.common.cell, self._system.pbc)
        layout = Layout.plan(structure, client.ready.cutoff, ranks, client.settings.partition, weights)
        common = point.common._replace(listed_cell=structure.cell, sums=None, balance=Balance(layout.weighted))
        self.point = Point(common, point.arrays | {LISTED_POSITIONS: positions}, layout, flux_rows=point.flux_rows)

    def _is_held(self, client: Client, info: dict[str, Any]) -> bool:
        """Say whether the ranks are at this very point, with its neighbour lists and its forces."""
        if client.moving is None:
            return False
        point, recipe, held_info = client.moving
        if point is not self.point or recipe != self._recipe or held_info.keys() != info.keys():
            return False
        return all(np.array_equal(held_info[key], info[key]) for key in info)

    def _place(self, client: Client) -> None:
        """Send each rank its atoms, and have it build their neighbour lists."""
        point = self.point
        assert point.layout is not None
        check_elements(self._bodies.numbers, client.ready.elements, self._engine.source.name)
        inner_ready = None
        if self.nesting is not None:
            inner_ready = inner.run(client, self.nesting.model)
            check_elements(self._bodies.numbers, inner_ready.elements, self.nesting.model.source.name)
        client.layout = None  # the ranks' lists are no longer those of any step job
        client.kept_lists.clear()
        client.moving = None
        pieces = {name: array.pieces(point.layout) for name, array in point.arrays.items()}
        requests = [
            Place(
                recipe=self._recipe,
                system=self._system,
                bodies=self._bodies.take(ids),
                common=point.common,
                arrays={name: by_rank[rank] for name, by_rank in pieces.items()},
            )
            for rank, ids in enumerate(point.layout.owned)
        ]
        replies = client.ask(requests, timed=True)
        rebuild.check_room(client, self._system.atoms, [reply.body for reply in replies])
        if inner_ready is not None:
            client.budget.check_with_inner(inner_ready.step_bytes)
        if self._recipe.heat_flux_interval:
            client.budget.check_heat_flux()
        client.report.rebuilds += 1

    def _hear(self, waiting: list[deque[Reached]], rank: int, message: Reached | Progress) -> None:
        """Take a rank's report. `waiting` holds each rank's shares of the points that are not complete yet."""
        if isinstance(message, Progress):
            assert self.on_progress is not None
            self.on_progress(message.step, message.kinetic)
            return
        waiting[rank].append(message)
        if all(waiting):
            reports = [queue.popleft() for queue in waiting]
            self.point = self.point.followed_by(reports)
            self._pass_on_rows(reports)
            self._warn_of_close_pair(reports)

    def _pass_on_rows(self, reports: Sequence[Reached]) -> None:
        if self.nesting is not None and reports and reports[0].difference_rows is not None:
            self.nesting.on_rows(reports[0].difference_rows)
        if self.scrutiny is not None and reports and reports[0].deviation_rows is not None:
            self.scrutiny.on_rows(reports[0].deviation_rows)

    def _take_last_point(self, answers: Sequence[Advanced]) -> None:
        reports = [answer.reached for answer in answers if answer.reached is not None]
        if not reports:
            return
        results = [answer.results for answer in answers if answer.results is not None]
        evaluation = None
        if results:
            assert self.point.layout is not None and reports[0].common is not None
            evaluation = Evaluation(self.point.layout, results, cell_volume(reports[0].common.cell))
        self.point = self.point.followed_by(reports, evaluation)

    def _book(self, replies: Sequence[Reply], seconds: float) -> None:
        """Add a request's steps to the report. The figures for the last step are the request's means."""
        report = self._engine.report
        answer: Advanced = replies[0].body
        if not answer.evaluations:
            return
        report.step_seconds = seconds / answer.evaluations
        report.steps += answer.evaluations
        report.rebuilds += answer.rebuilds
        if answer.results is not None:
            as_steps = [
                replace(reply, body=reply.body.results, bytes_sent=reply.bytes_sent // answer.evaluations)
                for reply in replies
            ]
            step.record_loads(report, as_steps)

    def _warn_of_close_pair(self, reports: Sequence[Reached]) -> None:
        pairs = [report.close_pair for report in reports if report.close_pair is not None]
        self._engine.close_pairs.warn_once_of(min(pairs, default=None), self._bodies.numbers)

    def _explosion_error(self, explosions: Sequence[Explosion], at_start: bool) -> ExplosionError:
        """Join what the ranks have found."""
        blamed = list(dict.fromkeys(atom for explosion in explosions for atom in explosion.atoms))
        noun = "atom" if len(blamed) == 1 else "atoms"
        names = f"{blamed[0]} and {blamed[1]}" if len(blamed) == 2 else list_briefly(blamed)
        cause = next(explosion.cause for explosion in explosions if explosion.cause)
        finding = cause.replace("{atoms}", f"{noun} {names}")
        good_step = self.point.common.step + self.step_offset
        if at_start:
            return ExplosionError(
                f"the run cannot go on from step {good_step}: {finding}. "
                "Check the structure, the velocities and the time step, which is in ASE's units: 1 fs is ase.units.fs."
            )
        return ExplosionError(
            f"the run exploded at step {good_step + 1}: {finding}. The atoms are left at step {good_step}. "
            "Try a shorter time step, or check that the model suits these conditions."
        )
