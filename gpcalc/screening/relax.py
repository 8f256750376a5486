"""Relax many structures."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCartesian, FixSymmetry

from gpcalc.calculator import GPCalculator
from gpcalc.dynamics import arguments
from gpcalc.errors import ExplosionError, InputError, ModelError, WorkerError
from gpcalc.pool.jobs import relax as relax_job
from gpcalc.pool.jobs import step
from gpcalc.pool.jobs.relax import Task
from gpcalc.pool.planner import Planner
from gpcalc.protocol.settings import flag, real
from gpcalc.relaxation.goal import Goal, Problem, Relaxed
from gpcalc.relaxation.relaxation import Relaxation
from gpcalc.relaxation.symmetry import TOLERANCE
from gpcalc.screening.stream import Stream

# Both are counted in graphs for each rank.
_UNDER_WAY = 3  # so a rank has some waiting to take the places of those that converge
_READ_AHEAD = 20  # finished structures wait for a slow one before them, up to here

_OF_A_RELAXATION = ("converged", "steps")  # entries of `info`


def relax(
    calc: GPCalculator,
    structures: Iterable[Atoms],
    *,
    fmax: float = 0.02,
    cell: bool = False,
    steps: int = 1000,
    pressure_GPa: float = 0.0,
    symmetry: bool = False,
) -> Iterator[Atoms]:
    """Relax many structures with L-BFGS, far faster than a loop over ASE's optimisers would.

    ```python
    for atoms in gpcalc.relax(calc, candidates, fmax=0.02, cell=True):
        if atoms.info.get("converged"):
            print(atoms.get_potential_energy(), atoms.get_volume())
    ```

    Each rank relaxes many small structures as one graph, in which one that has converged makes room for the next. A
    structure of more than 500 atoms is split in space.

    Args:
        calc: Its pool does the work. Its own results stay as they are, and it may be used inside the loop.
        structures: Any iterable, which is read a limited way ahead. Their constraints may be `FixAtoms`,
            `FixSymmetry`, and in a fixed cell `FixCartesian`.
        fmax: A structure has converged when every force is shorter, in eV/Å. With `cell`, so must be every row of
            (stress + pressure) × volume per atom, as in ASE's `FrechetCellFilter`.
        cell: Whether the periodic cell vectors relax too. Atoms that `FixAtoms` holds then follow the cell.
        steps: The most for one structure.
        pressure_GPa: The pressure on the cell.
        symmetry: Whether each structure keeps the space group that it has to within 0.01 Å.

    Yields:
        A relaxed copy of each structure, in the same order, with results as from `evaluate`, `info["converged"]` and
        `info["steps"]`. One that fails is left as it was, and has `info["error"]` and no calculator.

    Raises:
        InputError: If an argument is bad.
        ModelError: If the model cannot be loaded.
        WorkerError: If the pool cannot be started, or fails again and again.
    """
    pressure = real("pressure_GPa", pressure_GPa, least=-1e6, most=1e6, rule="a number") * units.GPa
    goal = Goal(arguments.positive("fmax", fmax), arguments.count("steps", steps), flag("cell", cell), pressure)
    if pressure and not cell:
        raise InputError("pressure_GPa needs cell=True")
    return _relaxed(Stream(calc, structures), goal, TOLERANCE if flag("symmetry", symmetry) else 0.0)


class _Entry(NamedTuple):
    """A structure that has been read, and not yet handed back."""

    number: int  # its index among the user's
    frame: Atoms
    task: Task


def _relaxed(stream: Stream, goal: Goal, tolerance: float) -> Iterator[Atoms]:
    stream.begin()
    graph_atoms = stream.limits.graph_atoms
    one_graph_each = graph_atoms * stream.limits.ranks
    window: deque[_Entry] = deque()
    while window or not stream.has_ended:
        under_way = sum(len(entry.frame) for entry in window if entry.task.outcome is None)
        held = sum(len(entry.frame) for entry in window)
        room = min(_UNDER_WAY * one_graph_each - under_way, _READ_AHEAD * one_graph_each - held)
        window.extend(_Entry(index, frame, _task(stream, frame, tolerance)) for index, frame in stream.read(room))

        tasks = [entry.task for entry in window if entry.task.outcome is None and stream.stays_whole(entry.frame)]
        if tasks:
            has_room = held + room < _READ_AHEAD * one_graph_each
            relax_job.run(stream.engine, goal, tasks, graph_atoms, more_are_waiting=has_room and not stream.has_ended)
        while window and (window[0].task.outcome is not None or not stream.stays_whole(window[0].frame)):
            index, frame, task = window.popleft()
            if task.close_pair is not None:
                stream.warn_once(index, frame, task.close_pair)
            yield _finished(stream, frame, task.outcome or _relax_in_space(stream, task.problem, goal))
    stream.raise_any_error()


def _task(stream: Stream, frame: Atoms, tolerance: float) -> Task:
    """Read a frame's constraints. If they cannot be kept, the task has its outcome at once."""
    free = None
    error = None
    for constraint in frame.constraints:
        kind = type(constraint)  # a subclass may do something else
        if kind is FixSymmetry and constraint.do_adjust_positions and constraint.do_adjust_cell:
            tolerance = getattr(constraint, "symprec", TOLERANCE)
        elif kind in (FixAtoms, FixCartesian):
            free = np.ones((len(frame), 3), bool) if free is None else free
            try:
                free[constraint.index] &= ~constraint.mask if kind is FixCartesian else False
            except IndexError as cause:
                error = f"{kind.__name__} names an atom that does not exist: {cause}"
        else:
            error = f"relax cannot keep this {kind.__name__}: use one of ASE's optimisers for the structure"
    if len(frame) == 0:
        error = "there are no atoms to relax"
    return Task(Problem(stream.structure_of(frame), free, tolerance), outcome=error)


def _relax_in_space(stream: Stream, problem: Problem, goal: Goal) -> Relaxed | str:
    """All ranks share each evaluation of a large structure, and the driver makes the steps between."""
    planner = Planner(stream.engine.settings)
    try:
        relaxation = Relaxation(problem, goal)
    except InputError as error:
        return str(error)
    try:
        while True:
            evaluation = step.run(stream.engine, planner, relaxation.structure)
            results: dict[str, Any] = evaluation.standard_results()
            pair = evaluation.close_pair()
            shortest = math.inf if pair is None else pair.distance
            if relaxation.take(results["energy"], results["forces"], evaluation.virial(), shortest):
                return relaxation.ending(results | {"energies": evaluation.energies()})
    except (InputError, ModelError, ExplosionError) as error:
        return relaxation.failure(error)
    except WorkerError as failure:
        return stream.blame.error_for(failure)


def _finished(stream: Stream, frame: Atoms, outcome: Relaxed | str) -> Atoms:
    if isinstance(outcome, str):
        for name in _OF_A_RELAXATION:  # an earlier one's
            frame.info.pop(name, None)
        return stream.finish(frame, outcome)
    frame.positions = outcome.positions
    frame.cell.array[:] = outcome.cell
    frame.info |= {"converged": outcome.converged, "steps": outcome.steps}
    return stream.finish(frame, outcome.results)
