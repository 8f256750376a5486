"""Diffusion coefficients and their error bars, against motions whose coefficient is known."""

import re

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.md.velocitydistribution import Stationary

from benchmarks.structures import heat
from gpcalc import CheckpointedRun, Dynamics, GPCalcWarning, InputError, diffusion_coefficients
from gpcalc.runs.diffusion import COLLECTIVE_ALLOWANCE, Diffusion, estimate
from tests.dynamics.systems import fluid
from tests.helpers import slow
from tests.runs import walkers
from tests.runs.test_run import make
from tests.toy_models import Nothing, SoftSpheres, Toy

CM2_PER_S = 1e-16 / 1e-12  # Å²/ps


def result_of(positions):
    return estimate(walkers.msd_of(positions), "Ar")


@pytest.mark.parametrize(
    ("motion", "coefficient", "samples", "atoms", "runs"),
    [
        (walkers.inertial, 0.3, 1000, 64, 40),
        slow(walkers.inertial, 0.3, 1500, 128, 300),
        slow(walkers.inertial, 0.3, 900, 1500, 40),
        slow(walkers.hopping, 0.03, 1500, 128, 200),
        slow(walkers.slowing, 0.3, 2000, 128, 200),
        slow(walkers.molecules, 0.3, 2000, 192, 200),
    ],
)
def test_the_interval_holds_the_true_value_as_often_as_it_says(motion, coefficient, samples, atoms, runs):
    rng = np.random.default_rng(0)
    results = [result_of(motion(rng, samples, atoms, coefficient)) for _ in range(runs)]
    values, errors = np.array([result[:2] for result in results if result.reason is None]).T / CM2_PER_S
    errors /= COLLECTIVE_ALLOWANCE  # these atoms, or their molecules, are independent
    assert len(values) > 0.9 * runs
    assert np.mean(abs(values - coefficient) < errors) > 0.95 - 2.5 * np.sqrt(0.95 * 0.05 / runs)
    assert errors.mean() < 1.6 * 1.96 * values.std()  # nor is it needlessly wide
    assert values.mean() == pytest.approx(coefficient, rel=0.02)


@pytest.mark.parametrize(
    ("motion", "reason"),
    [
        (lambda rng: walkers.inertial(rng, 1, 64, 0.3), "too short: it has 1 of the 17 samples"),
        (lambda rng: walkers.inertial(rng, 16, 64, 0.3), "too short: it has 16 of the 17 samples"),
        (lambda rng: walkers.inertial(rng, 100, 64, 3.0, memory=20), "too short.*ballistic"),
        (lambda rng: 0.2 * walkers.jitter(rng, 2000, 64, memory=3), "too short, or this is a solid.*caged"),
        (lambda rng: 3.0 * walkers.jitter(rng, 2000, 64, memory=1), "caged"),  # as the atoms of a turning molecule
        (lambda rng: np.zeros((100, 64, 3)), "caged"),
        (lambda rng: walkers.hopping(rng, 200, 640, 0.001), "caged"),
        (lambda rng: walkers.jitter(rng, 200, 640, memory=2000), "too short.*not yet passed their neighbours"),
        (lambda rng: walkers.inertial(rng, 2000, 3, 0.3), "it takes 8 atoms that can move, not 3"),
        (lambda rng: np.repeat(walkers.inertial(rng, 9000, 1, 0.3, 0.1), 12, axis=1), "move as one body"),
    ],
)
def test_a_motion_that_gives_no_coefficient(motion, reason):
    result = result_of(motion(np.random.default_rng(0)))
    assert result[:3] == (None, None, None)
    assert re.match(f"no coefficient: .*{reason}", str(result))


def test_a_slope_that_falls_for_ever_is_no_coefficient():
    """A curve that grows as t^0.905 is straight enough on any one window, but a large system shows its bend."""
    msd = walkers.msd_of(np.zeros((4000, 16, 3)))
    scatter = 1 + 0.001 * np.random.default_rng(0).normal(size=(16, len(msd.times)))
    msd.by_group["Ar"] = (msd.times / msd.times[1]) ** 0.905 * scatter
    msd.group_sizes["Ar"] *= 10**5
    assert "has not settled" in estimate(msd, "Ar").reason


def test_a_result_is_rounded_to_its_error():
    assert str(Diffusion(2.34567e-5, 1.26e-6, (1, 4))) == "D = (2.35 ± 0.13)e-5 cm²/s, from lags of 1 to 4 ps"
    assert str(Diffusion(9.87654e-4, 5.1e-7, (0.25, 1))).startswith("D = (9.8765 ± 0.0051)e-4 cm²/s")


def free_particles(calc, count, seed):
    positions = np.random.default_rng(seed).uniform(0, 200, (2 * count, 3))
    atoms = heat(Atoms(f"H{count}He{count}", positions, cell=[200] * 3, pbc=True), 3000, seed)
    atoms.calc = calc
    return Dynamics(atoms, 5 * units.fs, temperature_K=3000, damping=20 * units.fs, seed=seed, msd_interval=4)


def einstein(atoms, symbol):
    """D = kT / (m friction), in SI units. Seen from the centre of mass, that one's own share is missing."""
    mass, total = atoms[atoms.symbols.index(symbol)].mass, atoms.get_masses().sum()
    return 1e4 * 1.380649e-23 * 3000 * 20e-15 / 1.66053907e-27 * (1 / mass - 1 / total)


@pytest.mark.slow
def test_free_langevin_particles_follow_einsteins_relation(pooled, tmp_path):
    calc, misses, ratios = pooled(Nothing, workers=1, dtype="float64"), 0, []
    for seed in range(10):
        md = free_particles(calc, 200, seed)
        CheckpointedRun(md, tmp_path / str(seed), frame_interval=0, log_interval=0).run(1500)
        with pytest.warns(GPCalcWarning, match="Langevin's friction, with a damping of 20 fs"):
            results = diffusion_coefficients(tmp_path / str(seed))
            assert results == diffusion_coefficients(md)
        for symbol, result in results.items():
            misses += abs(result.coefficient - einstein(md.atoms, symbol)) > result.error
            ratios.append(result.coefficient / einstein(md.atoms, symbol))
            assert result.error / COLLECTIVE_ALLOWANCE < 0.2 * result.coefficient
    assert len(ratios) == 20 and misses <= 1 and np.mean(ratios) == pytest.approx(1, abs=0.02)


@pytest.mark.slow
def test_the_interval_covers_the_scatter_between_runs_of_a_real_liquid(pooled):
    atoms = heat(bulk("Ar", "fcc", a=6.08, cubic=True).repeat(3), 300)
    atoms.calc = pooled(SoftSpheres, workers=1, skin=1.5)
    Stationary(atoms)
    results = []
    for seed in range(17):
        md = Dynamics(atoms, 20 * units.fs, temperature_K=180, thermostat="bussi", seed=seed, msd_interval=8)
        md.run(4000)
        results.append(diffusion_coefficients(md)["Ar"])
    values, errors = np.array([result[:2] for result in results[1:] if result.reason is None]).T  # the first melts it
    assert len(values) >= 12 and np.sum(abs(values - values.mean()) > errors) <= 2
    assert 0.7 < errors.mean() / (1.96 * values.std(ddof=1)) < 2


def test_a_run_without_displacements_is_refused(pooled, tmp_path):
    with pytest.raises(InputError, match="is not a run's directory"):
        diffusion_coefficients(tmp_path)
    CheckpointedRun(make(), tmp_path).run(1)
    with pytest.raises(InputError, match=r"recorded no displacements.*msd_interval"):
        diffusion_coefficients(tmp_path)
    with pytest.raises(InputError, match="msd_interval"):
        diffusion_coefficients(Dynamics(fluid(pooled(Toy, workers=1, dtype="float64")), 1, ensemble="nve"))
    with pytest.raises(InputError, match="but is a Langevin"):
        diffusion_coefficients(make())
