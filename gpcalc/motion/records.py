"""Takes the samples that are due at a step."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpcalc.domain.lattice import Lattice
from gpcalc.domain.structure import cell_volume
from gpcalc.motion import displacements, distributions, heat_flux
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.system import Bodies, System

SAMPLED_STEP = "sampled_step"  # the tally that keeps a step from being sampled again when a run goes on from it


class Records(NamedTuple):
    """What has been recorded up to a whole step. Neither the dicts nor their arrays are ever changed."""

    tallies: dict[str, np.ndarray]  # the same on all ranks
    arrays: dict[str, np.ndarray]  # with a row for each atom
    wants_heat_flux: bool = False  # whether a sample of it is due at this step, and has not been taken before

    @classmethod
    def empty(cls, recipe: Recipe, system: System, bodies: Bodies) -> "Records":
        """Return the records of all atoms before the first sample."""
        tallies = {SAMPLED_STEP: np.array(-1)}
        arrays = {}
        if recipe.msd_interval:
            tallies |= displacements.empty_tallies(system, bodies, spacing=recipe.msd_interval * recipe.timestep)
            arrays[displacements.TRAVELLED] = np.zeros((system.atoms, 3))
        if recipe.rdf_interval:
            tallies |= distributions.empty_tallies(system, recipe.rdf_cutoff)
        if recipe.heat_flux_interval:
            tallies |= heat_flux.empty_tallies(system, recipe.timestep)
        return cls(tallies, arrays)


class Recorder:
    """Records one rank's atoms. Every rank must give it every step. The two functions are those of `distributions`."""

    def __init__(
        self,
        recipe: Recipe,
        system: System,
        bodies: Bodies,
        find_sites: Callable[[np.ndarray, Lattice, float], np.ndarray],
        add_up: Callable[[np.ndarray], np.ndarray],
    ) -> None:
        self._recipe = recipe
        self._system = system
        self._bodies = bodies
        self._find_sites = find_sites
        self._add_up = add_up

    def after(
        self, records: Records, step: int, positions: np.ndarray, cell: np.ndarray, move: np.ndarray | None
    ) -> Records:
        """Return the records with this step in them. `move` is the drift that has led to it, if there was one."""
        recipe = self._recipe
        if not (recipe.msd_interval or recipe.rdf_interval or recipe.heat_flux_interval):
            return records
        tallies, arrays, _ = records
        if recipe.msd_interval and move is not None:
            arrays = arrays | {displacements.TRAVELLED: arrays[displacements.TRAVELLED] + move}

        wants_msd = recipe.msd_interval and step % recipe.msd_interval == 0
        wants_rdf = recipe.rdf_interval and step % recipe.rdf_interval == 0
        is_new = bool(step > tallies[SAMPLED_STEP])
        wants_flux = is_new and recipe.heat_flux_interval > 0 and step % recipe.heat_flux_interval == 0
        if is_new and (wants_msd or wants_rdf or wants_flux):
            tallies = tallies | {SAMPLED_STEP: np.array(step)}
            if wants_msd:
                tallies, arrays = displacements.sample(tallies, arrays, self._system, self._bodies, self._add_up)
            if wants_rdf:
                lattice = Lattice.from_cell(cell, self._system.pbc)
                tallies = distributions.sample(
                    tallies, positions, self._bodies.numbers, lattice, cell_volume(cell), self._find_sites, self._add_up
                )
        return Records(tallies, arrays, wants_flux)
