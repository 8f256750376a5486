"""The toolkit in a user's own processes."""

import re

import pytest
import torch

from examples.transformer import Transformer
from gpcalc import InputError
from gpcalc.parallel import Groups, build_graph, predict
from tests.helpers import CHECKOUT, copper, sheared, torchrun
from tests.parallel import on_ranks
from tests.parallel.samples import crystal
from tests.toy_models import Toy, dense_toy_results

WORLDS = pytest.mark.parametrize(("world", "graph_parallel"), [(4, 2), (3, 3)])


@pytest.mark.slow
@WORLDS
def test_collectives_exchanges_attention_and_training(world, graph_parallel):
    output = torchrun(world, "-m", "tests.parallel.on_ranks", graph_parallel)
    assert all(output.count(name) == world for name in vars(on_ranks) if name.startswith("check_"))


@pytest.mark.slow
@WORLDS
def test_fine_tuning_through_fused_layers(world, graph_parallel):
    assert torchrun(world, "-m", "tests.parallel.samples", graph_parallel).count("fine-tuned") == world


@pytest.mark.slow
def test_the_training_example(tmp_path):
    output = torchrun(
        4, CHECKOUT / "examples" / "train_transformer.py", "--graph-parallel=2", "--steps=150", cwd=tmp_path
    )
    error, baseline, drift = map(float, re.findall(r"(\S+) m?eV", output))
    assert error < baseline / 5 and abs(drift) < 1
    Transformer().load_state_dict(torch.load(tmp_path / "transformer.pt"))


def test_predictions_in_a_lone_process():
    atoms = sheared(copper(2))
    arguments = {"cell": atoms.cell, "pbc": atoms.pbc, "dtype": torch.float64, "info": {"charge": 2}}
    graph, expected = (
        build_graph(Groups(), atoms.numbers, atoms.positions, Toy.cutoff, **arguments),
        dense_toy_results(atoms),
    )
    for training in (True, False, True):
        with torch.set_grad_enabled(training):
            found = predict(Toy(), graph)
        assert found.forces.requires_grad == training
        assert found.energy.item() == pytest.approx(expected["energy"] + 2, abs=1e-10)
        torch.testing.assert_close(found.forces, torch.tensor(expected["forces"])[graph.ids], rtol=0, atol=1e-10)
        torch.testing.assert_close(found.stress, torch.tensor(expected["stress"]), rtol=0, atol=1e-12)
    assert predict(Toy(), build_graph(Groups(), [1, 1], [(0, 0, 0), (1, 0, 0)], 3.5)).stress is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"numbers": [1.5] * 24}, "atomic numbers"),
        ({"numbers": [1]}, r"positions must have shape \(1, 3\)"),
        ({"cell": None}, "cell vector 0 is zero"),
        ({"cell": [1, 2, 3]}, "cell must have shape"),
        ({"cutoff": 0}, "cutoff"),
        ({"kernels": "fast"}, "kernels"),
    ],
)
def test_bad_structures(change, message):
    with pytest.raises(InputError, match=message):
        build_graph(Groups(), **crystal(24) | {"cutoff": 3.0} | change)
