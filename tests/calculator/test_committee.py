"""A list of models gives their mean."""

import pickle

import numpy as np
import pytest

from benchmarks.structures import heat, water
from gpcalc import GPCalculator, InputError, train
from tests.backends.gpu.steps import path_of
from tests.helpers import assert_same, results, sheared, slow


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_every_result_is_the_mean_of_the_members(pooled, workers, tmp_path):
    paths = [path_of("sevennet"), path_of("mace")]
    atoms = heat(sheared(water(3, 2, 2)), 300)
    direction = np.random.default_rng(0).normal(size=(len(atoms), 3))

    def everything(calc):
        found = results(atoms, calc)
        if workers > 1:
            found |= {"flux": calc.get_property("heat_flux", atoms), "H": calc.get_hessian_product(atoms, direction)}
        return found

    first, second = (everything(pooled(path, workers=1, dtype="float64")) for path in paths)
    with pickle.loads(pickle.dumps(GPCalculator(paths, workers=workers, threads=1, dtype="float64"))) as committee:
        assert_same(everything(committee), {name: (first[name] + second[name]) / 2 for name in first}, 1e-7)
        atoms.calc = committee
        atoms.info["REF_energy"], atoms.arrays["REF_forces"] = 0.0, first["forces"]
        with pytest.raises(InputError, match="committee cannot be fine-tuned"):
            train([atoms], committee, tmp_path / "tuned.safetensors")


@pytest.mark.parametrize("model", [[], [["sevennet-0"]], ["sevennet-0", 3]])
def test_a_bad_list(model):
    with pytest.raises(InputError, match="or a list of such"):
        GPCalculator(model)
