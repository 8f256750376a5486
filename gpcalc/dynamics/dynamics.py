"""Molecular dynamics on the ranks, behind the interface of ASE's integrators."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md.md import MolecularDynamics

from gpcalc.calculator import engine_of, is_committee, results_kept, store_results
from gpcalc.dynamics import arguments, pairing
from gpcalc.dynamics.cast import Cast, calculator_of
from gpcalc.dynamics.course import Course
from gpcalc.dynamics.doubts import DeviationLogger, Doubts
from gpcalc.dynamics.statistics import (
    ForceDeviations,
    ForceDifferences,
    HeatFluxes,
    MeanSquaredDisplacements,
    RadialDistributions,
)
from gpcalc.dynamics.tutor import Tutor
from gpcalc.dynamics.variables import from_variables, stored_choices, to_variables
from gpcalc.errors import InputError
from gpcalc.motion import deviations
from gpcalc.motion.integrator import bath_energy
from gpcalc.pool.jobs.advance import Journey
from gpcalc.runtime.signals import Interrupts

_AT_REST = 1e-12  # eV of kinetic energy


class Dynamics(MolecularDynamics):
    """Molecular dynamics that runs on the ranks of a `GPCalculator`. It is used like one of ASE's integrators.

    ```python
    md = Dynamics(atoms, 1 * units.fs, temperature_K=300, seed=1)
    md.attach(trajectory.write, interval=100)
    md.run(100_000)
    ```

    The ranks keep the atoms from one observer to the next, so your process does no work on the steps in between. The
    atoms and their results are current whenever an observer runs, and afterwards. What you change about them then
    takes effect on the next step.

    Args:
        atoms: They start with the momenta that they have, and move with their own masses. Their calculator must be a
            `GPCalculator`. Their constraints may be `FixAtoms`, `FixCartesian` and `FixCom`, and under `"npt"` only
            `FixCom`.
        timestep: In ASE's units, such as `0.5 * ase.units.fs`. With an `inner` model, it is the outer step.
        ensemble: `"nve"`, `"nvt"` or `"npt"`.
        temperature_K: The target of `"nvt"` and `"npt"`. Several values are joined by straight ramps of equal length.
        pressure_GPa: The target of `"npt"`, by default 0. It may be several values too.
        thermostat: For `"nvt"`: `"langevin"`, which is the default, `"bussi"` or `"nose-hoover"`.
        damping: The thermostat's time constant, in ASE's units. The barostat's is ten times as long.
        anisotropic: Whether `"npt"` may change the cell's shape.
        seed: Decides the thermostat's noise. By default it is drawn at random.
        ramp_steps: The step at which the ramps end. By default it is the last of the first run.
        msd_interval: The steps between samples of the mean squared displacements, or 0 for none.
        rdf_interval: The steps between samples of the radial distribution functions, or 0 for none.
        rdf_cutoff: How far those reach: by default 8 Å, and at most 30 Å.
        heat_flux_interval: The steps between samples of the heat flux, or 0 for none.
        inner: A student, or any other cheap model, for multiple time steps: what `GPCalculator` takes as its model, or
            such a calculator. It drives the inner steps. The energy surface and all results stay those of `atoms.calc`.
        inner_steps: How many of them make up a step. A student's file gives the default.
        check_interval: For a run of a student alone: the steps between comparisons with its teacher, or 0 for none.
        teacher: The model or the `GPCalculator` for those. By default it is the named model that the student records.
        difference_limit: By how much the two models' forces on an atom may differ before a warning, in eV/Å. By
            default it is the range that the student's file records.
        failed_frames: An extended XYZ file, to which the frames that exceed that limit are added.
        uncertain_frames: For a committee: an extended XYZ file, to which the frames that need labels are added.
        save_above: Those are the frames in which the members' forces on some atom deviate by more, in eV/Å.
        save_interval: The fewest steps from one of them to the next, since consecutive frames are much the same.
        stop_above: The deviation in eV/Å above which the run stops with a `DeviationError`.
        trajectory: A file or an ASE trajectory to write frames to, as for ASE's integrators.
        logfile: A file for ASE's log of the energies, or `"-"` for standard output. A committee adds its largest
            deviation.
        loginterval: The steps between those frames and lines.
        append_trajectory: Whether the frames are added to those that the file has.

    Raises:
        InputError: If an argument is bad, or does not fit the atoms.
    """

    def __init__(
        self,
        atoms: Atoms,
        timestep: float,
        *,
        ensemble: str = "nvt",
        temperature_K: float | Sequence[float] | None = None,
        pressure_GPa: float | Sequence[float] | None = None,
        thermostat: str | None = None,
        damping: float = 100 * units.fs,
        anisotropic: bool = False,
        seed: int | None = None,
        ramp_steps: int | None = None,
        msd_interval: int = 0,
        rdf_interval: int = 0,
        rdf_cutoff: float | None = None,
        heat_flux_interval: int = 0,
        inner: Any = None,
        inner_steps: int | None = None,
        check_interval: int = 0,
        teacher: Any = None,
        difference_limit: float | None = None,
        failed_frames: str | os.PathLike | None = None,
        uncertain_frames: str | os.PathLike | None = None,
        save_above: float | None = None,
        save_interval: int = 10,
        stop_above: float | None = None,
        trajectory: Any = None,
        logfile: Any = None,
        loginterval: int = 1,
        append_trajectory: bool = False,
    ) -> None:
        self._recipe = arguments.checked_recipe(
            timestep=timestep,
            ensemble=ensemble,
            temperatures=temperature_K,
            pressures=pressure_GPa,
            thermostat=thermostat,
            damping=damping,
            anisotropic=anisotropic,
            seed=seed,
            ramp_steps=ramp_steps,
            msd_interval=msd_interval,
            rdf_interval=rdf_interval,
            rdf_cutoff=rdf_cutoff,
            heat_flux_interval=heat_flux_interval,
        )
        if not isinstance(atoms, Atoms):
            raise InputError(f"Dynamics takes ASE's Atoms, not a {type(atoms).__name__}")
        self._tutor = Tutor(inner, teacher, check_interval, difference_limit, failed_frames)
        inner_steps = pairing.checked_inner_steps(inner_steps, self._tutor.inner, self._recipe.timestep)
        self._recipe = replace(self._recipe, has_inner=inner is not None, inner_steps=inner_steps)
        self._doubts = Doubts(uncertain_frames, save_above, save_interval, stop_above)
        logs_deviation = False
        if atoms.calc is not None:  # it may also be set later
            calc = calculator_of(atoms)
            self._doubts.check(calc)
            logs_deviation = is_committee(calc)
            if check_interval:
                self._tutor.teacher_for(calc)
        Course.starting(atoms, self._recipe, step=0)  # refuses the atoms before any file is replaced

        self._given = {"seed": seed, "ramp_steps": ramp_steps}
        self._course: Course | None = None  # from the first run on
        self._unobserved_step: int | None = None  # Ctrl-C may come between a step and its observers
        # Each is called with the step, the temperature, and whether the run is over. They cost no stop.
        self.watchers: list[Callable[[int, float, bool], None]] = []
        super().__init__(
            atoms,
            self._recipe.timestep,
            trajectory=trajectory,
            logfile=None if logs_deviation else logfile,
            loginterval=loginterval,
            append_trajectory=append_trajectory,
        )
        if logs_deviation and logfile:
            self.attach(self.closelater(DeviationLogger(self, atoms, logfile)), loginterval)

    @property
    def ensemble(self) -> str:
        """`"nve"`, `"nvt"` or `"npt"`."""
        return self._recipe.ensemble

    @property
    def thermostat(self) -> str | None:
        """The thermostat's name under `"nvt"`, and otherwise None."""
        return self._recipe.thermostat

    @property
    def seed(self) -> int:
        """The seed, whether it was given or drawn. It makes the same run again."""
        return self._recipe.seed

    # Running

    def run(self, steps: int = 50) -> bool:
        """Make some more steps, and call the observers that are due on the way.

        However the run ends, the atoms are at a whole step, and `nsteps` says which.

        Args:
            steps: How many.

        Returns:
            True, as ASE's integrators do.

        Raises:
            ExplosionError: If a step goes wrong. The atoms are left at the step before it.
            DeviationError: If a committee deviates by more than `stop_above`. The atoms are left at that step.
            InputError: If the atoms cannot be used, or do not fit in memory.
            WorkerError: If a rank raises an exception, or the pool fails again and again with no step in between.
            SystemExit: If the process receives SIGTERM, and has no handler of its own for that.
        """
        with Interrupts(keep_handlers=True):
            for _ in self.stops(steps):
                pass
        return True

    def irun(self, steps: int = 50) -> Iterator[bool]:
        """Do what `run` does, but yield before the first step and after each. The ranks then stop on every step.

        Args:
            steps: How many.

        Yields:
            Whether that was the last step.
        """
        return self.stops(steps, intervals=(1,))

    def step(self) -> None:
        """Make one step. As in ASE, this calls no observer and does not count in `nsteps`."""
        if self._recipe.has_ramp and self._recipe.ramp_steps is None:
            raise InputError("a ramp needs ramp_steps, unless run or irun is called first")
        with Interrupts(keep_handlers=True) as interrupts:
            self._advance(1, math.inf, interrupts)
            self.nsteps -= 1
            self._unobserved_step = None

    def stops(self, steps: int, intervals: Sequence[int] = (), seconds: float | None = None) -> Iterator[bool]:
        """Run like `irun`, but yield only at the start, at the end, after observers, and where the arguments say.

        This, `setup`, `variables` and `set_variables` serve `CheckpointedRun`, and are not public.

        Args:
            steps: How many more to make.
            intervals: It yields at the multiples of each, except of 0.
            seconds: It yields when so long has passed since it last went on from such a stop.
        """
        is_whole_float = isinstance(steps, float) and steps % 1 == 0  # as in run(1e6)
        steps = arguments.count("steps", int(steps) if is_whole_float else steps)
        self.max_steps = self.nsteps + steps
        if self._recipe.has_ramp and self._recipe.ramp_steps is None and steps > 0:
            self._recipe = replace(self._recipe, ramp_steps=self._current().point.common.step + steps)
        patience = math.inf if seconds is None else seconds
        try:
            self._go_to_stop(0, math.inf, calls_observers=self.nsteps in (0, self._unobserved_step))
            yield self.nsteps >= self.max_steps
            deadline = time.monotonic() + patience
            while self.nsteps < self.max_steps:
                self._go_to_stop(self._steps_to_next_stop(intervals), deadline, calls_observers=True)
                is_timed = time.monotonic() >= deadline
                yield self.nsteps >= self.max_steps
                if is_timed:
                    deadline = time.monotonic() + patience
        finally:
            self._tell_watchers(is_over=True)

    def _steps_to_next_stop(self, intervals: Sequence[int]) -> int:
        """Observers may come and go in mid-run, so they are looked at anew after each stop."""
        now = self.nsteps
        distances = [self.max_steps - now]
        for interval in [*intervals, self._tutor.check_interval, *(observer[1] for observer in self.observers)]:
            if 0 < interval < math.inf:
                # ASE takes any number. The whole multiples of a fraction are those of its numerator.
                period, _ = float(interval).as_integer_ratio()
                distances.append(period - now % period)
            elif -interval > now:  # such an observer is called at that one step
                distances.append(math.ceil(-interval) - now)
        return int(min(distances))

    def _go_to_stop(self, steps: int, deadline: float, calls_observers: bool) -> None:
        """Advance, and call the observers. No handler of signals stays in place while the generator is suspended."""
        with Interrupts(keep_handlers=True) as interrupts:
            self._advance(steps, deadline, interrupts)
            self._check_if_due()
            self._tell_watchers(is_over=False)
            if calls_observers:
                self._unobserved_step = None
                self._call_due_observers()

    def _check_if_due(self) -> None:
        assert self._course is not None
        tutor = self._tutor
        step = self._course.point.common.step
        if tutor.check_interval and self.nsteps % tutor.check_interval == 0 and step > tutor.watch.last_step:
            tutor.check(self.atoms, step, self.nsteps - step, self.dt, self.get_conserved_energy())

    def _call_due_observers(self) -> None:
        """Call them by ASE's rule. Each finds the step's results, even if the one before has used the calculator."""
        calc = calculator_of(self.atoms)
        for function, interval, positional, keywords in self.observers:
            is_due = self.nsteps % interval == 0 if interval > 0 else self.nsteps == -interval
            if is_due:
                with results_kept(calc, self.atoms):
                    function(*positional, **keywords)

    def _advance(self, steps: int, deadline: float, interrupts: Interrupts) -> None:
        """Have the ranks make some steps. However that ends, show the latest whole one in the atoms."""
        atoms = self.atoms
        calc = calculator_of(atoms)
        course = self._current()
        first_step = course.point.common.step
        if self.thermostat == "bussi" and first_step == 0 and atoms.get_kinetic_energy() < _AT_REST:
            raise InputError("the Bussi thermostat only scales velocities, but the atoms are at rest: give them some")
        engine = engine_of(calc)
        journey = Journey(engine, course.recipe, course.cast.system, course.cast.bodies, atoms.info, course.point)
        journey.step_offset = self.nsteps - first_step
        if self.watchers:
            journey.on_progress = lambda step, kinetic: self._tell(step + journey.step_offset, kinetic, is_over=False)
        self._tutor.accompany(journey, atoms, course.recipe.timestep)
        self._doubts.accompany(journey, atoms)
        if self._course is not None and course.point is not self._course.point:
            self._tutor.watch.forget_energies(first_step)
        self._course = course
        has_results = False
        with interrupts.held():
            try:
                with interrupts.released():
                    journey.run(first_step + steps, deadline, interrupts)
                has_results = True
            finally:
                point = journey.point
                self._course = replace(course, point=point)
                self._course.show_in(atoms)
                self.nsteps = point.common.step + journey.step_offset
                if point.common.step > first_step:
                    self._unobserved_step = self.nsteps
                self.masses = course.cast.bodies.masses[:, None]
                if point.evaluation is not None and (has_results or point is not course.point):
                    store_results(calc, atoms, self._course.results())

    def _current(self) -> Course:
        """Return the run as it stands, with whatever the user has changed since the last step."""
        if self.dt != self._recipe.timestep:
            self._recipe = replace(self._recipe, timestep=arguments.positive("timestep", self.dt))
        if self._course is None:
            return Course.starting(self.atoms, self._recipe, self.nsteps)
        return self._course.with_changes(self.atoms, self._recipe)

    def _tell_watchers(self, is_over: bool) -> None:
        if self.watchers and self._course is not None:
            sums = self._course.point.common.sums
            self._tell(self.nsteps, self.atoms.get_kinetic_energy() if sums is None else sums.kinetic, is_over)

    def _tell(self, step: int, kinetic: float, is_over: bool) -> None:
        assert self._course is not None
        temperature = 2 * kinetic / (max(self._course.cast.system.freedom, 1) * units.kB)
        for watcher in self.watchers:
            watcher(step, temperature, is_over)

    # Results

    def get_conserved_energy(self) -> float:
        """Return the energy of the atoms together with that of the thermostat and the barostat, in eV.

        The heat that a thermostat has exchanged is counted, and so is the work that a ramp has done. In every ensemble
        it therefore changes only by the error of the time step, and by what you do to the atoms yourself.
        """
        course = self._current()
        common = course.point.common
        of_bath = bath_energy(course.recipe, course.cast.system.freedom, common.bath, common.cell)
        return float(self.atoms.get_potential_energy() + self.atoms.get_kinetic_energy() + of_bath)

    def get_msd(self) -> MeanSquaredDisplacements:
        """Return the mean squared displacements of the run so far.

        Raises:
            InputError: If none have been recorded.
        """
        found = MeanSquaredDisplacements.from_variables(self._tallies())
        if found is None:
            raise InputError("no displacements have been recorded: give Dynamics an msd_interval, and run it")
        return found

    def get_rdf(self) -> RadialDistributions:
        """Return the partial radial distribution functions of the run so far.

        Raises:
            InputError: If none have been recorded.
        """
        found = RadialDistributions.from_variables(self._tallies())
        if found is None:
            raise InputError("no distribution functions have been recorded: give Dynamics an rdf_interval, and run it")
        return found

    def get_heat_flux(self) -> HeatFluxes:
        """Return every sample of the heat flux of the run so far.

        Raises:
            InputError: If none has been recorded.
        """
        found = None if self._course is None else HeatFluxes.from_variables(to_variables(self._course))
        if found is None:
            raise InputError("no heat flux has been recorded: give Dynamics a heat_flux_interval, and run it")
        return found

    def get_force_differences(self) -> ForceDifferences:
        """Return how much the student's forces have differed from the teacher's, at every step that compared them.

        Raises:
            InputError: If none has.
        """
        if self._tutor.watch.last_step < 0:
            raise InputError(
                "no forces have been compared: give Dynamics an inner model or a check_interval, and run it"
            )
        return ForceDifferences.from_rows(self._tutor.watch.rows())

    def get_force_deviations(self) -> ForceDeviations:
        """Return how much a committee's members have disagreed at every step so far.

        Raises:
            InputError: If no committee has made a step.
        """
        rows = self._doubts.rows()
        if not len(rows):
            raise InputError("no deviations have been recorded: give GPCalculator a list of models, and run it")
        return ForceDeviations(rows[:, deviations.STEP].astype(int), rows[:, deviations.LARGEST].copy())

    def last_force_differences(self) -> ForceDifferences | None:
        """Return those of the step that the atoms are at, if it has any. This serves the log, and is not public."""
        watch = self._tutor.watch
        if self._course is None or watch.last_step != self._course.point.common.step:
            return None
        return ForceDifferences.from_rows(watch.last_row()[None])

    def _tallies(self) -> dict[str, np.ndarray]:
        return {} if self._course is None else self._course.point.common.tallies

    def todict(self) -> dict[str, Any]:
        """Return the description that ASE's trajectories record."""
        return super().todict() | self._description() | {"seed": self.seed, "ramp_steps": self._recipe.ramp_steps}

    def _description(self) -> dict[str, Any]:
        recipe = self._recipe
        return {
            "ensemble": recipe.ensemble,
            "thermostat": recipe.thermostat,
            "temperature_K": list(recipe.temperatures),
            "pressure_GPa": list(recipe.pressures),
            "damping": recipe.damping,
            "anisotropic": recipe.anisotropic,
            "msd_interval": recipe.msd_interval,
            "rdf_interval": recipe.rdf_interval,
            "rdf_cutoff": recipe.rdf_cutoff if recipe.rdf_interval else None,
            "heat_flux_interval": recipe.heat_flux_interval,
            "inner_steps": recipe.inner_steps,
        }

    # Checkpoints

    def setup(self) -> dict[str, Any]:
        """Return, as data that JSON holds, what must be the same when a run is resumed."""
        cast = Cast.of(self.atoms, self._recipe, known=None if self._course is None else self._course.cast)
        own = {"timestep": float(self.dt), "constraints": cast.constraints()}
        return self._description() | own | self._tutor.setup()

    def variables(self) -> dict[str, np.ndarray]:
        """Return all that is carried from step to step, but for the atoms' positions, momenta and cell.

        The arrays are shared, and must not be changed. Their names and shapes change as samples are taken.
        """
        return to_variables(self._current()) | self._tutor.variables() | self._doubts.variables()

    def set_variables(self, variables: Mapping[str, np.ndarray]) -> None:
        """Go on from what `variables` has returned. The atoms and `nsteps` must be as they were then.

        Raises:
            InputError: If an array is missing, or another seed or length of the ramps was given. Nothing changes then.
        """
        seed, ramp_steps = stored_choices(variables)
        if self._given["seed"] not in (None, seed):
            raise InputError(f"the run's seed was {seed}, not {self._given['seed']}")
        if self._given["ramp_steps"] is not None:
            if self._recipe.has_ramp and ramp_steps not in (None, self._given["ramp_steps"]):
                raise InputError(f"the run's ramp_steps was {ramp_steps}, not {self._given['ramp_steps']}")
            ramp_steps = self._given["ramp_steps"]
        recipe = replace(self._recipe, timestep=float(self.dt), seed=seed, ramp_steps=ramp_steps)
        course = from_variables(variables, self.atoms, recipe)
        self._tutor.set_variables(variables)
        self._doubts.set_variables(variables)
        self._course = course
        self._recipe = recipe
