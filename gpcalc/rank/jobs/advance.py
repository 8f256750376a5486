"""The advance job: take over some atoms with their momenta, and then move them for many steps."""

import time

import numpy as np

from gpcalc.motion.explosion import Explosion
from gpcalc.protocol.messages import Advance, Advanced, Place, Progress, Reached, Rebuilt
from gpcalc.rank.company import Company
from gpcalc.rank.jobs import rebuild, step
from gpcalc.rank.state import RankState
from gpcalc.rank.stepper import Stepper

# What a rank may wish for at the end of a step. The ranks all do what the largest wish says.
_GO_ON = 0
_SAVE = 1
_END = 2

_SECONDS_PER_LOOK = 0.02  # at the line to the driver
_SECONDS_PER_PROGRESS = 0.5
_MOST_GROWTH = 1.25  # of a rank's neighbour list, before the driver must check again that it fits in memory
_HARMLESS_EDGES = 10_000


def place(state: RankState, request: Place) -> Rebuilt:
    """Make the stepper for the request's atoms, which builds their neighbour lists, and say how large those are."""
    state.stepper = None
    state.kept_lists = {}
    inner = state.inner if request.recipe.has_inner else None
    state.stepper = Stepper(request, state.evaluator, inner, state.settings.skin, Company(state.link))
    state.known_to_driver = dict(request.arrays)
    return rebuild.sizes(state)


def run(state: RankState, request: Advance) -> Advanced:
    """Make steps until the request's last one, or until there is a reason to end sooner."""
    stepper = state.stepper
    assert stepper is not None
    stepper.evaluations = 0
    stepper.rebuilds = 0
    if stepper.inner is not None:
        stepper.inner.alarm = request.alarm
        stepper.inner.is_alarmed = False
    try:
        with np.errstate(all="ignore"):  # what is not finite is reported as an explosion
            _make_steps(state, stepper, request)
    except Explosion as explosion:
        state.stepper = None
        reached = None if stepper.whole is None else _reached(state, stepper)
        return Advanced(reached, stepper.evaluations, stepper.rebuilds, explosion=explosion.with_traceback(None))
    assert stepper.totals is not None
    results = step.describe(state, stepper.totals, close_pair=None)
    stepper.totals = None
    differences = None if stepper.inner is None else stepper.inner.lengths
    counts = stepper.evaluations, stepper.rebuilds
    return Advanced(_reached(state, stepper), *counts, results, rebuild.sizes(state), differences=differences)


def _make_steps(state: RankState, stepper: Stepper, request: Advance) -> None:
    wishes = _Wishes(state, stepper, request)
    is_new = stepper.whole is None  # otherwise the driver has seen this step
    if is_new:
        stepper.begin(request.info)
    ranks = state.link.size
    granted = _GO_ON
    while (whole := stepper.whole) is not None:
        if granted == _END or whole.state.step >= request.last_step or whole.balance.is_spent(ranks):
            break
        if stepper.inner is not None and stepper.inner.is_alarmed:
            break
        if is_new and any(own.is_passed(whole.state.step, stepper.deviation) for own in request.thresholds):
            break
        if granted == _SAVE:
            state.driver.send(_reached(state, stepper))
        granted = stepper.step(request.info, wishes.next)
        is_new = True
        state.meter.tick()


class _Wishes:
    """Decides when this rank wishes to save or to end. Only this depends on a clock, and only rank 0 reads one."""

    def __init__(self, state: RankState, stepper: Stepper, request: Advance) -> None:
        self._state = state
        self._stepper = stepper
        self._request = request
        self._is_first_rank = state.link.rank == 0
        self._most_edges = _MOST_GROWTH * rebuild.sizes(state).skin_edges + _HARMLESS_EDGES
        self._rebuilds_seen = 0
        now = time.monotonic()
        self._end_time = now + request.seconds
        self._saved_at = now
        self._evaluations_saved = 0
        self._look_time = now + _SECONDS_PER_LOOK
        self._progress_time = now + _SECONDS_PER_PROGRESS

    def next(self) -> int:
        """Return the wish for the end of the step that is being made."""
        stepper = self._stepper
        if stepper.rebuilds != self._rebuilds_seen:
            self._rebuilds_seen = stepper.rebuilds
            if rebuild.sizes(self._state).skin_edges > self._most_edges:
                return _END
        if not self._is_first_rank:
            return _GO_ON

        now = time.monotonic()
        if now >= self._end_time:
            return _END
        if now < self._look_time:
            return _GO_ON
        self._look_time = now + _SECONDS_PER_LOOK
        if self._state.driver.has_asked_to_stop():
            return _END
        if self._request.wants_progress and now >= self._progress_time and stepper.whole is not None:
            self._progress_time = now + _SECONDS_PER_PROGRESS
            self._state.driver.send(Progress(stepper.whole.state.step, stepper.whole.state.sums.kinetic))
        saving = self._request.saving
        has_enough_steps = stepper.evaluations - self._evaluations_saved >= saving.steps
        if now - self._saved_at >= (saving.least_seconds if has_enough_steps else saving.most_seconds):
            self._saved_at = now
            self._evaluations_saved = stepper.evaluations
            return _SAVE
        return _GO_ON


def _reached(state: RankState, stepper: Stepper) -> Reached:
    """Describe the last whole step, leaving out the arrays that the driver has already."""
    assert stepper.whole is not None
    arrays = stepper.whole.arrays()
    known = state.known_to_driver
    reached = Reached(
        common=stepper.whole.common() if state.link.rank == 0 else None,
        arrays={name: None if array is known.get(name) else array for name, array in arrays.items()},
        close_pair=stepper.close_pair,
        flux_rows=np.array(stepper.flux_rows) if stepper.flux_rows and state.link.rank == 0 else None,
    )
    stepper.flux_rows = []
    if stepper.deviation_rows and state.link.rank == 0:
        reached.deviation_rows = np.array(stepper.deviation_rows)
    stepper.deviation_rows = []
    if stepper.inner is not None:
        if stepper.inner.rows and state.link.rank == 0:
            reached.difference_rows = np.array(stepper.inner.rows)
        stepper.inner.rows = []
    state.known_to_driver = arrays
    stepper.close_pair = None
    return reached
