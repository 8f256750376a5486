"""The thermostats' random numbers."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

from gpcalc.motion.noise import AtomNoise, GlobalNoise, philox


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [
        ([0] * 4, (0, 0), [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, (0xFFFFFFFF,) * 2, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
        (
            [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
            (0xA4093822, 0x299F31D0),
            [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
        ),
    ],
)
def test_philox_gives_its_authors_known_answers(counter, key, expected):
    words = philox([np.array([word], np.uint64) for word in counter], key)
    assert [int(word[0]) for word in words] == expected


def test_an_atoms_noise_does_not_depend_on_its_company_or_on_earlier_draws():
    everyone = AtomNoise(seed=3, ids=np.arange(20_000))
    ids = np.array([19_999, 4, 8192])
    few = AtomNoise(seed=3, ids=ids)
    for step in (5, 6, 3000, 2, 2**32 + 2):
        assert_array_equal(few.at(step), everyone.at(step)[ids])
    assert not np.isin(few.at(2), few.at(2**32 + 2)).any()
    assert AtomNoise(seed=3, ids=ids[:0]).at(1).shape == (0, 3)


def test_it_is_normal_and_uncorrelated_between_seeds_steps_atoms_and_axes():
    sources = [AtomNoise(seed, np.arange(100)) for seed in range(4)]
    noise = np.array([[source.at(step) for step in range(200)] for source in sources])
    assert stats.kstest(noise.ravel(), "norm").pvalue > 0.01
    for axis in range(noise.ndim):
        for values in (noise, (noise**2 - 1) / np.sqrt(2)):
            products = np.moveaxis(values, axis, 0)[1:] * np.moveaxis(values, axis, 0)[:-1]
            assert abs(products.mean()) < 4 / np.sqrt(products.size)


def test_the_global_noise_has_its_distributions_in_any_order():
    source = GlobalNoise(seed=2**100, others=7)
    normals, squares = np.transpose([source.at(step) for step in range(3000)])
    assert stats.kstest(normals, "norm").pvalue > 0.01 and stats.kstest(squares, "chi2", args=(7,)).pvalue > 0.01
    assert len(set(normals)) == 3000
    assert GlobalNoise(seed=2**100, others=7).at(1000) == (normals[1000], squares[1000])
