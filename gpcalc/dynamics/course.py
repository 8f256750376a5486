"""Keep the user's atoms and the last whole step of the ranks the same, whichever of the two has changed."""

from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms

from gpcalc.domain.structure import Structure, cell_volume, check_geometry, list_briefly
from gpcalc.dynamics.cast import Cast
from gpcalc.errors import InputError
from gpcalc.motion.balance import Balance
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.records import SAMPLED_STEP, Records
from gpcalc.motion.state import LISTED_POSITIONS, MOMENTA, POSITIONS, Bath, Common
from gpcalc.pool.evaluation import Evaluation
from gpcalc.pool.point import PerAtom, Point


@dataclass(frozen=True)
class Course:
    """A run as it stands: what it does, to which atoms, and where it has got to."""

    recipe: Recipe
    cast: Cast
    point: Point

    @classmethod
    def starting(cls, atoms: Atoms, recipe: Recipe, step: int) -> "Course":
        """Begin at the atoms as they are, with a bath at rest and nothing recorded."""
        cast = Cast.of(atoms, recipe)
        records = Records.empty(recipe, cast.system, cast.bodies)
        bath = Bath.at_rest(*recipe.targets(step), has_barostat=recipe.ensemble == "npt")
        cell, arrays = _read_motion(atoms, recipe)
        common = Common(step, cell, cell, bath, sums=None, balance=Balance(weighted=False), tallies=records.tallies)
        recorded = {name: PerAtom([array]) for name, array in records.arrays.items()}
        return cls(recipe, cast, Point(common, arrays | recorded))

    def with_changes(self, atoms: Atoms, recipe: Recipe) -> "Course":
        """Take in what the user has changed. If that is nothing, this very course is returned.

        Raises:
            InputError: If the atoms cannot be used, or the change would spoil what has been recorded.
        """
        point = self.point
        cast = Cast.of(atoms, recipe, known=self.cast)
        is_same_run = cast is self.cast and recipe.timestep == self.recipe.timestep
        is_in_place = cast is self.cast and self.is_in_place(atoms)
        if (
            is_same_run
            and is_in_place
            and np.array_equal(atoms.arrays.get("momenta", 0), point.arrays[MOMENTA].whole())
        ):
            return self if recipe is self.recipe else replace(self, recipe=recipe)

        cell, motion = _read_motion(atoms, recipe)
        common = point.common._replace(sums=None)
        arrays = point.arrays
        if not is_same_run and point.common.tallies[SAMPLED_STEP] >= 0:
            self._check_records_survive(cast, recipe)
        elif not is_same_run:
            fresh = Course.starting(atoms, recipe, common.step).point
            common = common._replace(tallies=fresh.common.tallies)
            arrays = fresh.arrays
        if is_same_run and is_in_place:  # the owners and the lists still serve
            changed = Point(common, arrays | {MOMENTA: motion[MOMENTA]}, point.layout)
        else:
            changed = Point(common._replace(cell=cell, listed_cell=cell), arrays | motion)
        return Course(recipe, cast, replace(changed, flux_rows=point.flux_rows))

    def is_in_place(self, atoms: Atoms) -> bool:
        """Say whether the atoms have the point's positions and cell."""
        has_same_cell = np.array_equal(atoms.cell.array, self.point.common.cell)
        return has_same_cell and np.array_equal(atoms.positions, self.point.arrays[POSITIONS].whole())

    def show_in(self, atoms: Atoms) -> None:
        """Give the atoms the point's cell, positions and momenta. The ranks have applied the constraints."""
        atoms.cell.array[:] = self.point.common.cell
        atoms.set_positions(self.point.arrays[POSITIONS].whole(), apply_constraint=False)
        atoms.set_momenta(self.point.arrays[MOMENTA].whole(), apply_constraint=False)

    def results(self) -> Evaluation:
        """Return the point's results. Their layout has the atoms where they are now, as pictures of it expect."""
        evaluation = self.point.evaluation
        assert evaluation is not None
        layout = evaluation.layout
        cell = self.point.common.cell
        reference = replace(layout.reference, positions=self.point.arrays[POSITIONS].whole(), cell=cell)
        return replace(evaluation, layout=replace(layout, reference=reference, lattice=layout.lattice.deformed(cell)))

    def _check_records_survive(self, cast: Cast, recipe: Recipe) -> None:
        old = self.cast.bodies
        new = cast.bodies
        follows_motion = recipe.msd_interval or recipe.heat_flux_interval
        changed = None
        if not np.array_equal(old.numbers, new.numbers):
            changed = "atoms or their elements"
        elif follows_motion and not np.array_equal(old.free, new.free):
            changed = "fixed atoms"
        elif follows_motion and recipe.timestep != self.recipe.timestep:
            changed = "time step"
        if changed:
            raise InputError(
                f"the {changed} cannot change once displacements, distribution functions or the heat flux have been "
                "recorded. Undo the change, or make a new Dynamics."
            )


def _read_motion(atoms: Atoms, recipe: Recipe) -> tuple[np.ndarray, dict[str, PerAtom]]:
    """Check the atoms' cell, positions and momenta, and return copies: the cell, and the others by their names."""
    structure = Structure(atoms.numbers, atoms.get_positions(), atoms.cell.array.copy(), atoms.pbc)
    check_geometry(structure)
    if recipe.rdf_interval and not cell_volume(structure.cell):
        raise InputError("radial distribution functions need a density, but the cell is missing or not 3D")
    momenta = atoms.get_momenta()
    if not np.isfinite(momenta).all():
        bad_atoms = np.flatnonzero(~np.isfinite(momenta).all(axis=1))
        raise InputError(f"the momentum of atom {list_briefly(bad_atoms)} is NaN or infinite")
    positions = PerAtom([np.ascontiguousarray(structure.positions, dtype=np.float64)])
    return structure.cell, {POSITIONS: positions, LISTED_POSITIONS: positions, MOMENTA: PerAtom([momenta])}
