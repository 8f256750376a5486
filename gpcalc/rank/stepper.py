"""Dynamics on one rank: the loop around the evaluator, the integrator and the recorder."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from gpcalc.domain.committee import FORCE, force_deviations
from gpcalc.domain.lattice import Lattice
from gpcalc.domain.partition import emptiest_origin
from gpcalc.domain.structure import check_density
from gpcalc.errors import InputError
from gpcalc.motion import explosion, heat_flux
from gpcalc.motion.balance import EDGES_PER_ATOM, EDGES_PER_GHOST, Balance
from gpcalc.motion.explosion import Explosion
from gpcalc.motion.integrator import Flight, Integrator, Reading, State
from gpcalc.motion.lists import Lists
from gpcalc.motion.records import Recorder, Records
from gpcalc.motion.state import LISTED_POSITIONS, MOMENTA, POSITIONS, Bath, Common
from gpcalc.protocol.messages import ClosePair, Place
from gpcalc.rank.company import Company
from gpcalc.rank.contacts import closest_implausible_pair
from gpcalc.rank.evaluator import Evaluator, Totals
from gpcalc.rank.inner_steps import InnerSteps
from gpcalc.rank.refusal import Refusal


class Whole(NamedTuple):
    """A whole step that has passed every check. It stays as it is while the next one is made."""

    state: State
    lists: Lists
    balance: Balance
    records: Records

    def common(self) -> Common:
        """Return the part that is the same on all ranks."""
        state = self.state
        return Common(
            state.step, state.cell, self.lists.cell, state.bath, state.sums, self.balance, self.records.tallies
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the part that has a row for each owned atom."""
        motion = {POSITIONS: self.state.positions, MOMENTA: self.state.momenta, LISTED_POSITIONS: self.lists.positions}
        return motion | self.records.arrays


class Stepper:
    """Moves the atoms that one rank owns. Every rank must make the same calls in the same order.

    Attributes:
        whole: The last good step. It is None until `begin` has succeeded.
        totals: The results of the last evaluation, until the caller clears them.
        close_pair: The closest implausible pair that this rank has seen, until the caller clears it.
        flux_rows: The samples of the heat flux, until the caller clears them. They are too many to keep here.
        deviation: The largest of a committee's forces on any rank at the last evaluation, in eV/Å, or else zero.
        deviation_rows: The step and the deviation of each of a committee's whole steps, until the caller clears them.
        inner: The inner model's part, if the recipe has one.
        evaluations: How many there have been, until the caller clears it.
        rebuilds: The same for the rebuilds after the first.
    """

    def __init__(
        self, place: Place, evaluator: Evaluator, inner: Evaluator | None, skin: float, company: Company
    ) -> None:
        """Take over the atoms, and build their neighbour lists.

        Raises:
            Refusal: If the structure is unusable.
        """
        self.whole: Whole | None = None
        self.totals: Totals | None = None
        self.close_pair: ClosePair | None = None
        self.flux_rows: list[np.ndarray] = []
        self.deviation = 0.0
        self.deviation_rows: list[tuple[int, float]] = []
        self.evaluations = 0
        self.rebuilds = 0
        self._place: Place | None = place
        self._system = place.system
        self._bodies = place.bodies
        self._evaluator = evaluator
        self._skin = skin
        self._company = company
        self._integrator = Integrator(place.recipe, place.system, place.bodies)
        self._inner_steps = place.recipe.inner_steps
        self._evaluators = [evaluator]
        self.inner: InnerSteps | None = None
        if inner is not None:
            self._evaluators.append(inner)
            self.inner = InnerSteps(inner, self._inner_steps, self._integrator, place.bodies, company)
        self._cutoff = max(own.cutoff for own in self._evaluators)
        self._recorder = Recorder(place.recipe, place.system, place.bodies, company.find_sites, company.add_up)
        self._first_lists = self._choose_first_lists(place)
        self._rebuild(self._first_lists)

    def begin(self, info: dict[str, Any]) -> None:
        """Evaluate the atoms where they were placed.

        Raises:
            Explosion: If no step could start from there.
            Refusal: If the model refuses the composition or the info.
        """
        assert self._place is not None
        common = self._place.common
        arrays = dict(self._place.arrays)
        positions = arrays.pop(POSITIONS)
        momenta = arrays.pop(MOMENTA)
        lists = self._first_lists
        has_same_lists = np.array_equal(arrays.pop(LISTED_POSITIONS), lists.positions)
        cell = lists.cell if np.array_equal(common.cell, lists.cell) else common.cell

        flight = self._integrator.start(common.step, cell, positions, momenta, common.bath)
        # In place of a wish, the ranks tell each other whether their lists are those that the atoms came with.
        state, balance, lists_differ = self._complete(flight, lists, common.balance, info, lambda: not has_same_lists)
        if common.sums is not None and common.sums.potential == state.sums.potential and not lists_differ:
            # Ranks have been at this very step before. Go on with their numbers, so as to get their bits.
            state = state._replace(momenta=momenta, sums=common.sums)
            balance = common.balance
        records = self._recorder.after(Records(common.tallies, arrays), state.step, positions, cell, move=None)
        self._accept(Whole(state, lists, balance, records), info)
        self._place = None

    def step(self, info: dict[str, Any], wish: Callable[[], int]) -> int:
        """Make one step. `wish` is called late in it, and the largest number that it gives on any rank is returned.

        Raises:
            Explosion: If the step goes wrong. The evaluator's lists may then no longer be those of `whole`.
        """
        last = self.whole
        assert last is not None
        self.totals = None  # their edges are as large as those of the next evaluation
        try:
            flight = self._integrator.depart(last.state)
        except OverflowError:
            raise Explosion(explosion.RUNAWAY_BATH) from None

        lists = self._lists_for(flight, last.lists)
        for _ in range(self._inner_steps - 1):
            assert self.inner is not None
            self.inner.pass_by(flight, lists, info)
            lists = self._lists_for(flight, lists)
        state, balance, granted = self._complete(flight, lists, last.balance, info, wish)

        stride = state.sums.stride
        if stride > explosion.SUSPECT_MOVE:
            jump = self._integrator.conserved_energy(state) - self._integrator.conserved_energy(last.state)
            if explosion.has_jumped(jump, self._system.atoms):
                raise self._too_fast(jump)
        records = self._recorder.after(last.records, state.step, state.positions, state.cell, flight.move)
        self._accept(Whole(state, lists, balance, records), info)
        return granted

    def _accept(self, whole: Whole, info: dict[str, Any]) -> None:
        """Make a step the last good one. Its heat flux needs its final momenta, so that is a further evaluation."""
        if whole.records.wants_heat_flux:
            state = whole.state
            velocities = state.momenta * self._bodies.free / self._bodies.masses[:, None]
            totals = self._evaluator.evaluate(state.positions, state.cell, info, velocities)
            assert totals.heat_flux is not None
            measured = state.step, state.cell, velocities, totals.energies, totals.heat_flux
            self.flux_rows.append(heat_flux.sample(*measured, self._system, self._bodies, self._company.add_up))
        if self.inner is not None:
            self.inner.record(whole.state, self._system.atoms)
        if self.totals is not None and self.totals.members is not None:
            self.deviation_rows.append((whole.state.step, self.deviation))
        self.whole = whole

    def _complete(
        self, flight: Flight, lists: Lists, balance: Balance, info: dict[str, Any], wish: Callable[[], int]
    ) -> tuple[State, Balance, int]:
        """Compute the forces at a flight's positions, meet the other ranks, and make a whole step of it."""
        integrator = self._integrator
        totals = self.totals = self._evaluator.evaluate(flight.positions, flight.cell, info)
        self.evaluations += 1
        pair = closest_implausible_pair(self._evaluator.subdomain, totals.edges)
        forces = totals.forces if self.inner is None else self.inner.forces_at_outer_step(flight, totals.forces, info)
        half_kick = integrator.half_kick(forces)
        if flight.move is not None:
            integrator.arrive(flight, half_kick)
        potential = float(totals.energies.sum())
        reading = integrator.measure(flight, half_kick, lists.followed(flight.cell), potential, totals.virial)

        is_on_top = pair is not None and pair.distance < explosion.ON_TOP
        any_on_top = is_on_top
        granted = wish()
        if totals.members is not None:
            self.deviation = float(force_deviations(totals.members[:, :, FORCE]).max(initial=0))
        if self._company.size > 1:
            flags = [is_on_top, granted, self.deviation]
            reading, balance, (any_on_top, granted, self.deviation) = self._meet(flight, reading, balance, flags)

        if any_on_top:
            blamed = [pair.first, pair.second] if pair is not None and is_on_top else []
            raise Explosion(f"{{atoms}} are on top of each other, less than {explosion.ON_TOP} Å apart", blamed)
        if not (math.isfinite(reading.added[0]) and math.isfinite(reading.largest[2])):
            raise explosion.not_finite(self._bodies.ids, totals.energies, forces)
        if not reading.stride < explosion.ABSURD_MOVE:
            raise self._too_fast()
        if pair is not None:
            self.close_pair = min(pair, self.close_pair or pair)
        try:
            return integrator.finish(flight, half_kick, reading), balance, int(granted)
        except OverflowError:
            raise Explosion(explosion.RUNAWAY_BATH) from None

    def _meet(
        self, flight: Flight, reading: Reading, balance: Balance, flags: list[float]
    ) -> tuple[Reading, Balance, list[Any]]:
        """Return the reading and the balance of all ranks together, and the largest value of each flag."""
        assert self.totals is not None
        ghosts = self._evaluator.subdomain.plan.ghosts
        work = int(self.totals.edge_counts.sum()) + EDGES_PER_ATOM * len(self._bodies.ids)
        load = work + EDGES_PER_GHOST * ghosts
        # Hosts may round functions differently. All take rank 0's bath and cell, so that no such difference can grow.
        has_barostat = flight.flow is not None
        cell_floats = flight.cell.ravel().tolist() if has_barostat else []
        added, largest, agreed = self._company.meet(
            added=[work, ghosts, *reading.added],
            largest=[load, *reading.largest, *flags],
            from_first=cell_floats + flight.bath.to_floats(),
        )
        flight.bath = Bath.from_floats(agreed[len(cell_floats) :])
        if has_barostat:
            flight.cell = np.array(agreed[: len(cell_floats)]).reshape(3, 3)
        balance = balance.after_step(work=added[0], ghosts=added[1], largest_load=largest[0], ranks=self._company.size)
        return Reading(added[2:], largest[1 : -len(flags)]), balance, largest[-len(flags) :]

    def _too_fast(self, jump: float | None = None) -> Explosion:
        strides = self._integrator.strides()
        _, (largest,), _ = self._company.meet([], [float(strides.max(initial=0))], [])
        return explosion.too_fast(self._bodies.ids, strides, largest, jump)

    def _choose_first_lists(self, place: Place) -> Lists:
        """Take the lists that the atoms had, so that the forces have the same bits, unless they no longer hold."""
        common = place.common
        positions = place.arrays[POSITIONS]
        lists = self._lists_at(place.arrays[LISTED_POSITIONS], common.listed_cell)
        cell = lists.cell if np.array_equal(common.cell, lists.cell) else common.cell
        own_farthest = float(np.linalg.norm(positions - lists.followed(cell), axis=1).max(initial=0))
        _, (farthest,), _ = self._company.meet([], [own_farthest], [])
        return lists if lists.hold(farthest, cell) else self._lists_at(positions, cell)

    def _lists_at(self, positions: np.ndarray, cell: np.ndarray, lattice: Lattice | None = None) -> Lists:
        lattice = lattice or Lattice.from_cell(cell, self._system.pbc)
        return Lists(positions, cell, lattice, self._cutoff, self._skin)

    def _lists_for(self, flight: Flight, old: Lists) -> Lists:
        """Return the old lists if they hold, and else rebuild. In mid-run, a structure that is refused has exploded."""
        if old.hold(flight.farthest, flight.cell):
            return old
        has_same_cell = flight.cell is old.cell
        lists = self._lists_at(flight.positions, flight.cell, old.lattice if has_same_cell else None)
        try:
            if not has_same_cell:
                check_density(self._system.atoms, lists.lattice.basis, np.empty(0), self._cutoff)
            self._rebuild(lists)
        except InputError as error:
            raise Explosion(f"the cell has collapsed: {_without_advice(error)}") from None
        except Refusal as refusal:
            raise Explosion(_without_advice(refusal.error) if refusal.error else "") from None
        self.rebuilds += 1
        return lists

    def _rebuild(self, lists: Lists) -> None:
        # Each rank cuts the cell open where its own atoms are not. With one cut for all, an atom that had crossed it
        # would be wrapped to the far side, and stretch its rank's box over the whole cell.
        lattice = lists.lattice
        origin = emptiest_origin(lattice, lattice.fractional(lists.positions))
        bodies = self._bodies
        for evaluator in self._evaluators:
            evaluator.rebuild(bodies.ids, bodies.numbers, lists.positions, lattice, origin, self._system.composition)


def _without_advice(error: Exception) -> str:
    """The advice about units that follows a refusal does not fit a structure that was sound when the run began."""
    finding, _, _ = str(error).partition(";")
    return finding
