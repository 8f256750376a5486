"""A run's last whole step as the arrays of a checkpoint, without the atoms' own positions, momenta and cell.

    seed, ramp_steps     as text, since a seed may have any size; -1 if no run has set the ramp's length
    motion_step          the steps made, by which the noise, the ramps and the samples go
    bath                 `Bath.to_floats`
    sampled_step, msd_*, rdf_*, heat_flux_*   the tallies
    heat_flux            a row for each sample, as `motion/heat_flux.py` lays it out
    atom_*               the arrays that have a row for each atom

The rest serves only to get the same bits on the same number of ranks:

    ranks, owners        0 and an empty array if the atoms have not been divided
    listed_cell, balance
    sums                 `Sums.to_floats`, or an empty array
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from ase import Atoms

from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.dynamics.course import Course
from gpcalc.errors import InputError
from gpcalc.motion import displacements, heat_flux
from gpcalc.motion.balance import Balance
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.state import MOMENTA, POSITIONS, Bath, Common, Sums
from gpcalc.pool.point import PerAtom, Point

_PER_ATOM = "atom_"


def to_variables(course: Course) -> dict[str, np.ndarray]:
    """Return the arrays. The large ones are shared with the course, and cannot be written to."""
    point = course.point
    common = point.common
    ramp_steps = course.recipe.ramp_steps
    variables = {
        "seed": np.array(str(course.recipe.seed)),
        "ramp_steps": np.array(-1 if ramp_steps is None else ramp_steps),
        "motion_step": np.array(common.step),
        "bath": np.array(common.bath.to_floats()),
        "ranks": np.array(0 if point.layout is None else len(point.layout.owned)),
        "owners": np.empty(0, np.int32) if point.layout is None else point.layout.owners,
        "listed_cell": common.listed_cell.copy(),
        "balance": np.array(common.balance, float),
        "sums": np.array([] if common.sums is None else common.sums.to_floats()),
    }
    for name, array in point.arrays.items():
        if name not in (POSITIONS, MOMENTA):
            variables[_PER_ATOM + name] = array.whole()
    if course.recipe.heat_flux_interval:
        variables["heat_flux"] = np.concatenate([heat_flux.no_rows(course.cast.system), *point.flux_rows])
    return variables | common.tallies


def stored_choices(variables: Mapping[str, np.ndarray]) -> tuple[int, int | None]:
    """Return the seed and the ramp's length."""
    _require(variables, ["seed", "ramp_steps"])
    ramp_steps = int(variables["ramp_steps"])
    return int(str(variables["seed"])), None if ramp_steps < 0 else ramp_steps


def from_variables(variables: Mapping[str, np.ndarray], atoms: Atoms, recipe: Recipe) -> Course:
    """Undo `to_variables`, given the atoms as they were then. Arrays with other names are ignored.

    Raises:
        InputError: If an array is missing, or does not fit the atoms.
    """
    fresh = Course.starting(atoms, recipe, step=0)
    _require(variables, list(to_variables(fresh)))
    if recipe.msd_interval:
        origins = displacements.origin_names(int(variables["msd_samples"]))
        _require(variables, [_PER_ATOM + name for name in origins])

    arrays = dict(fresh.point.arrays)
    for name, array in variables.items():
        if name.startswith(_PER_ATOM):
            if array.shape != (len(atoms), 3):
                raise InputError(f"the run's {name} has shape {array.shape}, but there are {len(atoms)} atoms")
            arrays[name.removeprefix(_PER_ATOM)] = PerAtom([array.copy() if array.flags.writeable else array])

    weighted, achievable, waste = variables["balance"].tolist()
    common = Common(
        step=int(variables["motion_step"]),
        cell=fresh.point.common.cell,
        listed_cell=np.array(variables["listed_cell"]),
        bath=Bath.from_floats(variables["bath"].tolist()),
        sums=Sums.from_floats(variables["sums"].tolist()) if variables["sums"].size else None,
        balance=Balance(bool(weighted), achievable, waste),
        tallies={name: np.array(variables[name]) for name in fresh.point.common.tallies},
    )
    layout = None
    if ranks := int(variables["ranks"]):
        structure = Structure(fresh.cast.bodies.numbers, arrays[POSITIONS].whole(), common.cell, fresh.cast.system.pbc)
        layout = Layout.with_owners(structure, variables["owners"], ranks, weighted=bool(weighted))
    flux_rows = (variables["heat_flux"],) if recipe.heat_flux_interval else ()
    return replace(fresh, point=Point(common, arrays, layout, flux_rows=flux_rows))


def _require(variables: Mapping[str, np.ndarray], names: list[str]) -> None:
    if missing := [name for name in names if name not in variables]:
        raise InputError(f"the run's stored state lacks {', '.join(missing)}")
