"""A list of models gives their mean, and says how much they disagree."""

import json
import pickle

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from numpy.testing import assert_allclose

from benchmarks.structures import heat, water
from gpcalc import GPCalculator, InputError, evaluate, train
from tests.backends.gpu.steps import path_of
from tests.helpers import assert_same, results, sheared, slow
from tests.oracles import BARS, REFERENCES, SHARED, needs
from tests.toy_models import Toy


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


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_against_mace_torchs_committee(workers):
    paths = [needs(SHARED / "models" / "mace-tutorial" / f"mace02_com{number}_swa.model") for number in (1, 2, 3)]
    expected = json.loads((REFERENCES / "committee" / "committee.json").read_text())
    atoms = Atoms(expected.pop("numbers"), expected.pop("positions"), cell=expected.pop("cell"), pbc=True)
    with GPCalculator(paths, workers=workers, threads=1, dtype="float64") as calc:
        _, in_a_batch = evaluate(calc, [water(1), atoms])
        for name, value in expected.items():
            quantity, _, part = name.partition("_")
            bar = BARS["float64"][quantity] * (len(atoms) if quantity == "energy" else 1)
            if part == "var":  # an error e of each member changes it by up to 2 e σ
                bar *= 2 * np.sqrt(np.max(value))
            for found in calc.get_property(name, atoms), in_a_batch.calc.get_property(name):
                assert np.shape(found) == np.shape(value)
                assert_allclose(found, value, rtol=0, atol=bar, err_msg=name)


def test_members_differ_in_family_cutoff_and_head_and_each_has_the_dispersion(mace_models, tmp_path):
    models = [mace_models / "heads.model", Toy(), mace_models / "heads.model"]
    heads = ["r2scan", None, "pt_head"]
    dispersion = {"functional": "pbe", "cutoff": 9.0, "coordination_cutoff": 7.0}
    arguments = {"threads": 1, "dtype": "float64", "dispersion": dispersion}
    atoms = sheared(water(3, 2, 2))
    members = []
    for model, head in zip(models, heads, strict=True):
        with GPCalculator(model, head=head, workers=1, **arguments) as calc:
            members.append(results(atoms, calc))
    with GPCalculator(models, head=heads, workers=2, **arguments) as calc:
        (in_a_batch,) = evaluate(calc, [atoms])
        for name in "energy", "forces", "stress":
            rows = np.array([member[name] for member in members])
            for part, value in {"": rows.mean(axis=0), "_comm": rows, "_var": rows.var(axis=0)}.items():
                assert_allclose(calc.get_property(name + part, atoms), value, rtol=1e-9, atol=1e-9)
                assert_allclose(in_a_batch.calc.results[name + part], value, rtol=1e-9, atol=1e-9)
        assert calc.report().rebuilds == 1

        atoms.calc = calc
        assert atoms.get_properties(["energy"])["energy"] == pytest.approx(calc.results["energy_comm"].mean())
        for name in "out.traj", "out.xyz", "out.db":
            atoms.write(tmp_path / name)
            assert ase.io.read(tmp_path / name).get_potential_energy() == pytest.approx(calc.results["energy"])
        with pytest.raises(InputError, match="2 heads for 3 model"):
            calc.set(head=["r2scan", None])


def test_one_model_has_no_variance(pooled):
    with pytest.raises(PropertyNotImplementedError):
        pooled(workers=1).get_property("energy_var", water(1))


@pytest.mark.parametrize("model", [[], [["sevennet-0"]], ["sevennet-0", 3]])
def test_a_bad_list(model):
    with pytest.raises(InputError, match="or a list of such"):
        GPCalculator(model)
