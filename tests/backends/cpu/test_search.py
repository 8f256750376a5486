"""The neighbour search against the whole matrix of distances."""

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist

from gpcalc import InputError
from gpcalc.backends.choice import make_workspace
from gpcalc.backends.columns import Columns
from gpcalc.backends.cpu.search import make_search


def search(sites, own_sites, cutoff, reach, threads=1):
    ids = 10 * np.arange(len(sites))
    return make_search(make_workspace(fused=True, threads=threads))(sites, own_sites, cutoff, reach, ids)


def cloud(count, side):
    return np.random.default_rng(0).uniform(0, side, (count, 3))


@pytest.mark.parametrize(
    ("sites", "reach"),
    [
        pytest.param(cloud(2500, 30), 5.0, id="several chunks"),
        pytest.param(cloud(2500, 10), 7.0, id="chunks that are halved"),
        pytest.param(cloud(200, 12), 5.0, id="too few to sort"),
        pytest.param(cloud(1, 1), 5.0, id="alone"),
        pytest.param(np.indices((10, 10, 10)).reshape(3, -1).T.copy() * 1.0, 2.0, id="at exactly the reach"),
        pytest.param(np.concatenate([cloud(300, 15) + shift for shift in (-1e8, 0, 1e8)]), 4.0, id="far apart"),
    ],
)
@pytest.mark.parametrize("threads", [1, 2])
def test_it_finds_every_pair_nearest_first(sites, reach, threads):
    own_sites = np.arange(0, len(sites), 2)
    counts, found = search(sites, own_sites, cutoff=1.0, reach=reach, threads=threads)

    distances = cdist(sites[own_sites], sites)
    receivers = np.repeat(np.arange(len(own_sites)), counts)
    times_found = np.zeros(distances.shape, int)
    np.add.at(times_found, (receivers, found), 1)
    assert np.array_equal(times_found, (distances <= reach) & (distances > 0))
    steps = np.diff(distances[receivers, found])[np.diff(receivers) == 0]
    assert (steps > -1e-4).all()


def test_it_names_the_atoms_that_coincide():
    sites = cloud(1500, 30)
    sites[1400] = sites[1201]
    sites[0] = -100  # a receiver with no edges comes first
    with pytest.raises(InputError, match="atoms 12010 and 14000 are at the same point"):
        search(sites, np.arange(1300), cutoff=3.0, reach=3.5)


def test_it_refuses_a_clump_whose_pairs_would_not_fit_in_memory():
    with pytest.raises(InputError, match="has 199,999 neighbours within 3 Å"):
        search(cloud(200_000, 1), np.arange(200_000), cutoff=3.0, reach=3.5)


@pytest.mark.parametrize("stray", [-1e8, 1e8])
def test_a_stray_point_does_not_make_all_others_candidates(stray):
    points = torch.from_numpy(np.concatenate([[[stray] * 3], cloud(2000, 60)]))
    places = torch.arange(len(points))
    runs = Columns(points, reach=5.0, divisions=1).runs(places, places)
    assert (runs[..., 1] - runs[..., 0]).sum(dim=1).max() < 100
