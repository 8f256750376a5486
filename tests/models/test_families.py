"""The table of families, and the worked example that adds one."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from ase.build import bulk
from ase.neighborlist import neighbor_list
from numpy.testing import assert_allclose

from gpcalc import GPCalcWarning, InputError, ModelError
from gpcalc.catalogue.recognise import CONVERTED, FILE_TYPES, recognise
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.models.families import FAMILIES
from gpcalc.models.load import convert_model, load_model
from gpcalc.parallel import Groups, build_graph, predict
from tests.helpers import CHECKOUT

EXAMPLE = CHECKOUT / "examples" / "new_family.py"


def test_the_drivers_table_and_the_ranks_table_have_the_same_families():
    assert FILE_TYPES.keys() == {key for key, family in FAMILIES.items() if family.read_contents}
    assert CONVERTED not in FAMILIES


def test_the_keys_that_converted_files_store_are_kept():
    assert FAMILIES.keys() >= {"sevennet", "mace", "nequix", "uma", "student"}


@pytest.fixture
def toy_file(tmp_path, monkeypatch):
    """A file of the example's family, whose rows are in the tables for the length of one test."""
    example = runpy.run_path(str(EXAMPLE))
    monkeypatch.setitem(FILE_TYPES, "toy", example["TOY_FILE_TYPE"])
    monkeypatch.setitem(FAMILIES, "toy", example["TOY_FAMILY"])
    path = tmp_path / "salt.toy"
    example["write_toy_file"](path)
    return path


def weights_in(path):
    return json.loads(path.read_text().removeprefix("toy model\n"))


def rewrite(path, weights):
    path.write_text("toy model\n" + json.dumps(weights))


def salt(repeats):
    atoms = bulk("NaCl", "rocksalt", a=5.64, cubic=True).repeat(repeats)
    atoms.rattle(0.05, seed=0)
    return atoms


def formula_energy(weights, atoms):
    """The formula in the example's docstring, with NumPy and ASE's neighbour list."""
    cutoff = weights["cutoff"]
    receivers, senders, distances = neighbor_list("ijd", atoms, cutoff)
    x = distances[:, None] / cutoff
    envelope = 1 - 28 * x**6 + 48 * x**7 - 21 * x**8
    orders = np.arange(1, len(weights["radial"]) + 1)
    basis = np.sin(orders * np.pi * x) / distances[:, None] * envelope
    rows = [weights["elements"].index(number) for number in atoms.numbers[senders]]
    on_edges = (basis @ weights["radial"]) * np.array(weights["embedding"])[rows]
    messages = np.zeros((len(atoms), on_edges.shape[1]))
    np.add.at(messages, receivers, on_edges)
    return ((messages / (1 + np.exp(-messages))) @ weights["readout"]).sum()


def formula_forces(weights, atoms, step=1e-5):
    forces = np.zeros((len(atoms), 3))
    for coordinate in np.ndindex(forces.shape):
        for sign in (1, -1):
            moved = atoms.copy()
            moved.positions[coordinate] += sign * step
            forces[coordinate] -= sign * formula_energy(weights, moved) / (2 * step)
    return forces


# Fused kernels read the radial network from a spline, so their bar is that of the built-in families in float64.
@pytest.mark.parametrize(("kernels", "tolerance"), [("plain", 1e-8), ("fused", 3e-6)])
@pytest.mark.parametrize("converted", [False, True], ids=["as written", "converted"])
def test_the_new_family_gives_its_formula(toy_file, converted, kernels, tolerance):
    source = resolve_model(toy_file)
    if converted:
        source = ModelSource("salt.safetensors", convert_model(source))
    assert recognise(source.content) == (CONVERTED if converted else "toy")
    network = load_model(source, torch.float64)
    atoms = salt(1)
    options = {"cell": atoms.cell.array, "pbc": True, "dtype": torch.float64, "kernels": kernels}
    graph = build_graph(Groups(), atoms.numbers, atoms.positions, network.cutoff, **options)
    with torch.no_grad():
        found = predict(network, graph)

    weights = weights_in(toy_file)
    forces = formula_forces(weights, atoms)
    assert abs(forces).max() > 0.1
    assert_allclose(found.energy.item(), formula_energy(weights, atoms), rtol=0, atol=tolerance)
    assert_allclose(found.forces.detach(), forces[graph.ids[: graph.owned]], rtol=0, atol=tolerance)


def test_the_example_prints_its_formulas_energy_from_two_ranks(toy_file):
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.startswith(f"{formula_energy(weights_in(toy_file), salt(2)):.4f} eV, largest force")


def test_the_new_family_gets_errors_that_name_the_file_and_the_cause(toy_file):
    weights = weights_in(toy_file)
    with pytest.raises(InputError, match=r"salt\.toy: it has no heads"):
        load_model(resolve_model(toy_file), torch.float64, head="pbe")

    rewrite(toy_file, weights | {"charges": True})
    with pytest.raises(ModelError, match=r"salt\.toy: it uses the toy option charges.*trust_checkpoint"):
        load_model(resolve_model(toy_file), torch.float64)
    with pytest.warns(GPCalcWarning, match="the toy option charges"):
        load_model(resolve_model(toy_file), torch.float64, trust=True)

    del weights["readout"]
    rewrite(toy_file, weights)
    with pytest.raises(ModelError, match=r"salt\.toy: it is not a whole Toy checkpoint: 'readout' is missing"):
        load_model(resolve_model(toy_file), torch.float64)


def test_a_foreign_file_is_told_of_every_family(toy_file):
    torch.save({"weight": torch.ones(3)}, toy_file)
    with pytest.raises(ModelError, match=r"known family \(.*MACE \.model.*Toy \.toy\)"):
        resolve_model(toy_file)
