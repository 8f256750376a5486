"""Calculators that share a pool each keep their neighbour lists on its ranks."""

import gc

import numpy as np
import pytest
from ase.build import bulk

from gpcalc import Dynamics, evaluate
from gpcalc.pool.jobs import rebuild
from tests.helpers import assert_same, copper, results


def band(calc, count=4):
    """Images that are too far apart to share a list."""
    images = [copper(2) for _ in range(count)]
    for index, image in enumerate(images):
        image.positions[0] += 0.25 * index
        image.calc = calc.share()
    return images


def sweep(images):
    """Move and evaluate each in turn. Return how many lists that has built."""
    before = images[0].calc.report().rebuilds
    for image in images:
        image.rattle(0.002, seed=1)
        image.get_forces()
    return images[0].calc.report().rebuilds - before


@pytest.mark.parametrize("workers", [1, 2])
def test_images_do_not_evict_each_other(pooled, workers):
    calc = pooled(workers=workers, dtype="float64")
    images = band(calc)
    assert sweep(images) == 4
    sweep(images)  # one may be divided again, now that its work is known
    list(evaluate(calc, [bulk("Si")]))
    images[1].calc.get_hessian_product(images[1], np.ones((32, 3)))
    assert sweep(images) == sweep(images[::-1]) == 0
    images[2].positions[5] += 0.4
    assert sweep(images) == 1
    for image in images:
        assert_same(results(image, image.calc), results(image, calc.share()))


def test_lists_are_let_go_with_their_calculators_and_past_a_limit(pooled, monkeypatch):
    calc = pooled(workers=1, dtype="float64")
    images = band(calc)
    Dynamics(band(calc, 1)[0], 1.0, ensemble="nve").run(1)  # which takes the ranks' memory for itself
    kept = calc._engine._client.kept_lists
    assert not kept and sweep(images) == 4
    images[0].positions[5] += 0.4
    assert sweep(images) == 1 and len(kept) == 4
    del images[:2]
    gc.collect()
    assert len(kept) == 2

    monkeypatch.setattr(rebuild, "_MOST_KEPT_ATOMS", 3 * 32)
    images += band(calc)
    assert sweep(images) == 4 and sweep(images) == 3 and len(kept) == 4
