"""Green and Kubo's formula, on series whose conductivity is known. The notebook's test has argon."""

from dataclasses import replace

import numpy as np
import pytest
from ase import units
from scipy.signal import lfilter

from gpcalc import InputError
from gpcalc.dynamics.statistics import HeatFluxes
from gpcalc.runs.conductivity import estimate

SPACING = 10 * units.fs
KELVIN = 300.0
VOLUME = 4000.0
# In W/(m K), for a flux of unit variance that forgets within one sample, from SI constants.
ASE_TIME = 1e-10 * (1.66053907e-27 / 1.602176634e-19) ** 0.5
UNIT = (1.602176634e-19 * 1e-10 / ASE_TIME) ** 2 * 1e-14 / (VOLUME * 1e-30 * 1.380649e-23 * KELVIN**2)


def remembering(rng, samples, memory):
    """Unit variance, and a correlation of `memory` to the power of the lag."""
    return lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.normal(size=(samples + 200, 3)), axis=0)[200:]


def integral_of(memory):
    return 1 / (1 - memory) - 0.5


def fluxes(total, **currents):
    ones = np.ones(len(total))
    currents = currents or {"Ar": np.zeros_like(total)}
    return HeatFluxes(SPACING * np.arange(len(total)), total, total, currents, KELVIN * ones, VOLUME * ones)


def test_the_interval_covers_the_true_value():
    rng = np.random.default_rng(0)
    results = [estimate([fluxes(remembering(rng, 12_000, 0.85))]) for _ in range(40)]
    exact = UNIT * integral_of(0.85)
    assert sum(abs(result.value - exact) < result.error for result in results) >= 34
    assert np.mean([result.value for result in results]) == pytest.approx(exact, rel=0.04)
    assert np.mean([result.error for result in results]) < 0.25 * exact


def test_a_mixtures_zero_of_energy_and_its_flow_of_matter_are_taken_out():
    """The current drags heat along, at once and with a delay. With no flow of matter only `own` is left."""
    rng = np.random.default_rng(1)
    own, current = remembering(rng, 100_000, 0.7), remembering(rng, 100_000, 0.8)
    total = own + 2 * np.roll(current, 4, axis=0)
    results = [
        estimate([fluxes(total + zero * current + 5, Li=current, Cl=-0.2 * current)]).value for zero in (0, -2000)
    ]
    assert results[0] == pytest.approx(UNIT * integral_of(0.7), rel=0.08)
    assert results[1] == pytest.approx(results[0], rel=1e-6)


def test_a_solids_currents_do_not_diffuse_and_change_nothing():
    rng = np.random.default_rng(2)
    own, rattling = remembering(rng, 100_000, 0.9), np.gradient(remembering(rng, 100_000, 0.5), axis=0)
    result = estimate([fluxes(own * [1, 1, 0.5] + 300 * rattling, Mg=rattling, O=-1.5 * rattling)])
    assert result.by_axis == pytest.approx(UNIT * integral_of(0.9) * np.array([1, 1, 0.25]), rel=0.15)


def test_several_runs_narrow_the_band_and_must_be_alike():
    rng = np.random.default_rng(3)
    runs = [fluxes(remembering(rng, samples, 0.8)) for samples in (4000, 9000, 20_000, 30_000)]
    together = estimate(runs)
    assert together.value == pytest.approx(UNIT * integral_of(0.8), abs=together.error)
    assert together.band[20] < 0.5 * estimate(runs[:1]).band[20]
    for change, message in [
        ({"times": 2 * runs[1].times}, "every 10, 20 fs"),
        ({"temperatures": 2 * runs[1].temperatures}, "300, 600 K"),
        ({"currents": {"Kr": runs[1].total}}, "different elements"),
        ({"volumes": 0 * runs[1].volumes}, "needs a volume"),
    ]:
        with pytest.raises(InputError, match=message):
            estimate([runs[0], replace(runs[1], **change)])


def test_a_run_that_is_too_short_gives_no_number():
    rng = np.random.default_rng(4)
    assert "96 samples" in str(estimate([fluxes(remembering(rng, 50, 0.5))]))
    results = [estimate([fluxes(remembering(rng, 1000, 0.99))]) for _ in range(10)]
    assert all(result.value is None and "longer" in result.reason for result in results)
