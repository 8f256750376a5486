"""Displacements and distribution functions against those of a trajectory that has every step."""

import itertools

import numpy as np
import pytest
from ase.constraints import FixAtoms
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose, assert_array_equal

from gpcalc import InputError
from gpcalc.dynamics.statistics import MeanSquaredDisplacements, RadialDistributions
from gpcalc.pool.point import Point
from tests.dynamics.systems import TIMESTEP, dynamics, fluid
from tests.helpers import slow
from tests.toy_models import Toy


def frames_of(md, steps):
    return [md.atoms.copy() for _ in md.irun(steps)]


def unwrapped_ways(frames):
    """[frames, atoms, 3]: the sum of each step's shortest change of the fractional coordinates, in that step's cell."""
    moves = []
    for before, after in itertools.pairwise(frames):
        change = after.get_scaled_positions() - before.get_scaled_positions()
        moves.append((change - np.rint(change)) @ after.cell)
    return np.cumsum([np.zeros_like(moves[0]), *moves], axis=0)


def dense_squares(ways, lag):
    """[atoms]: the mean over the origins that the manual names, and how many there are."""
    spacing = 8
    while lag > 2 * spacing:
        spacing *= 2
    origins = np.arange(0, len(ways) - lag, spacing)
    return np.square(ways[origins + lag] - ways[origins]).sum(axis=2).mean(axis=0), len(origins)


def dense_distribution(frames, first, second, edges):
    total = 0
    for atoms in frames:
        centres, others, distances = neighbor_list("ijd", atoms, edges[-1])
        symbols = np.array(atoms.get_chemical_symbols())
        counts, _ = np.histogram(distances[(symbols[centres] == first) & (symbols[others] == second)], edges)
        density = np.sum(symbols == second) / atoms.get_volume()
        total += counts / np.sum(symbols == first) / density / (4 / 3 * np.pi * np.diff(edges**3))
    return total / len(frames)


@pytest.mark.parametrize(("name", "workers"), [("npt", 1), slow("npt-anisotropic", 3), slow("langevin", 3)])
def test_they_equal_those_of_a_dense_trajectory(pooled, name, workers):
    """The atoms drift, are wrapped and change their owners, and the cell is much thinner than the cutoff."""
    atoms = fluid(pooled(Toy, workers=workers, dtype="float64"), counts=(8, 2, 2))
    atoms.set_velocities(atoms.get_velocities() + np.array([0.1, 0, 0]))
    md = dynamics(atoms, name, msd_interval=2, rdf_interval=50, rdf_cutoff=9.0)
    md.attach(atoms.wrap, interval=95)
    frames = frames_of(md, 150)

    ways = unwrapped_ways(frames)[::2]
    ways -= np.average(ways, axis=1, weights=atoms.get_masses())[:, None]
    msd = md.get_msd()
    lags = [*range(1, 17), *range(18, 33, 2), *range(36, 65, 4), 72]
    assert_allclose(msd.times, np.multiply([0, *lags], 2 * TIMESTEP))
    for index, lag in enumerate(lags, start=1):
        squares, origins = dense_squares(ways, lag)
        assert msd.origin_counts[index] == origins
        for symbol in "CO":
            own = squares[atoms.symbols == symbol]
            groups = np.split(own, np.cumsum(msd.group_sizes[symbol])[:-1])
            assert msd[symbol][index] == pytest.approx(own.mean(), rel=1e-9)
            assert_allclose(msd.by_group[symbol][:, index], [group.mean() for group in groups], rtol=1e-9)
    assert msd["O"][0] == 0 and msd["O"][-1] > 1

    rdf = md.get_rdf()
    edges = np.linspace(0, 9, 201)
    assert rdf.samples == 4 and list(rdf.by_pair) == [("C", "C"), ("C", "O"), ("O", "O")]
    assert_allclose(rdf.distances, edges[:-1] + 0.0225)
    for pair in itertools.product("CO", repeat=2):
        assert_allclose(rdf[pair], dense_distribution(frames[::50], *pair, edges), rtol=1e-12)
    assert rdf["C", "O"][-50:].mean() == pytest.approx(1, abs=0.1)

    assert_array_equal(MeanSquaredDisplacements.from_variables(md.variables())["C"], msd["C"])
    assert_array_equal(RadialDistributions.from_variables(md.variables())["C", "C"], rdf["C", "C"])


def test_the_ranks_send_each_time_origin_only_once(pooled, monkeypatch):
    sent = []
    followed_by = Point.followed_by

    def noting(point, reports, evaluation=None):
        sent.extend(name for name, array in reports[0].arrays.items() if array is not None and "origin" in name)
        return followed_by(point, reports, evaluation)

    monkeypatch.setattr(Point, "followed_by", noting)
    frames_of(dynamics(fluid(pooled(Toy, workers=1, dtype="float64")), "nve", msd_interval=1), 20)
    assert sent == ["msd_origin_0", "msd_origin_8", "msd_origin_16"]


def test_fixed_atoms_are_left_out_and_give_a_frame_of_rest(pooled):
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
    is_fixed = (atoms.symbols == "C") | (np.arange(len(atoms)) < 5)
    atoms.set_constraint(FixAtoms(mask=is_fixed))
    start = atoms.get_positions()
    md = dynamics(atoms, "nve", msd_interval=10)
    md.run(10)
    msd = md.get_msd()
    assert list(msd.by_element) == ["O"]
    assert msd["O"][1] == pytest.approx(np.square(atoms.positions - start)[~is_fixed].sum(axis=1).mean())


@pytest.mark.slow
def test_a_cluster_in_a_box_on_more_ranks_than_atoms(pooled):
    atoms = fluid(None)[:2]
    atoms.pbc = False
    atoms.calc = pooled(Toy, workers=3, dtype="float64")
    md = dynamics(atoms, "langevin", msd_interval=1, rdf_interval=1)
    frames = frames_of(md, 10)
    for pair, found in md.get_rdf().by_pair.items():
        assert_allclose(found, dense_distribution(frames, *pair, np.linspace(0, 8, 201)))
    assert any(found.any() for found in md.get_rdf().by_pair.values())


def test_what_would_spoil_the_records_is_refused_and_can_be_undone(pooled):
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
    md = dynamics(atoms, "nve", msd_interval=1)
    with pytest.raises(InputError, match="no displacements have been recorded"):
        md.get_msd()
    md.run(3)
    with pytest.raises(InputError, match="give Dynamics an rdf_interval"):
        md.get_rdf()
    assert RadialDistributions.from_variables(md.variables()) is None

    md.dt = TIMESTEP / 2
    with pytest.raises(InputError, match="the time step cannot change"):
        md.run(1)
    md.dt = TIMESTEP
    atoms.set_constraint(FixAtoms([0]))
    with pytest.raises(InputError, match="the fixed atoms cannot change"):
        md.run(1)
    atoms.set_constraint()
    atoms.append("H")
    with pytest.raises(InputError, match="the atoms or their elements cannot change"):
        md.run(1)
    del atoms[-1]
    md.run(2)
    assert len(md.get_msd().times) == 6
