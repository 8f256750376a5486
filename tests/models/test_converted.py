"""Converted models are the same networks."""

import json

import pytest
import safetensors.torch
import torch

from gpcalc import ModelError
from gpcalc.catalogue.source import ModelSource, resolve_model
from gpcalc.models.io.converted import read_converted
from gpcalc.models.load import convert_model, load_model
from gpcalc.parallel import Groups, build_graph, predict
from tests.oracles import SHARED, needs
from tests.references.frames import structures


def assert_converts(model, head=None):
    source, atoms, found = resolve_model(model), next(structures()), []
    for content in (source.content, convert_model(source)):
        network = load_model(ModelSource("mine", content), torch.float64, head)
        options = {"cell": atoms.cell.array, "pbc": True, "dtype": torch.float64, "kernels": "plain"}
        with torch.no_grad():
            found.append(
                predict(network, build_graph(Groups(), atoms.numbers, atoms.positions, network.cutoff, **options))
            )
    torch.testing.assert_close(*found, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("model", "head"), [("sevennet-mf-0", "r2scan"), ("sevennet-0_22may2024", None)])
def test_sevennet(model, head):
    assert_converts(model, head)


def test_nequix():
    assert_converts(needs(SHARED / "models" / "nequix-mp-1.nqx"))


def test_mace(mace_models):
    assert_converts(mace_models / "mpa-0.model")
    assert_converts(mace_models / "heads.model", "r2scan")


def test_version_1_as_documented_opens_and_others_are_refused():
    tree = {
        "dict": [[8, {"tuple": [1.5, None]}], ["w", {"tensor": "0"}], ["r", {"record": ["a.B", [2], {"dict": []}]}]]
    }
    header = {"format": "gpcalc model", "version": "1", "family": "mace", "origin": "", "contents": json.dumps(tree)}

    def file(**changes):
        return safetensors.torch.save({"0": torch.arange(3)}, header | changes)

    family, contents = read_converted(file())
    assert (family, contents[8], contents["w"].tolist()) == ("mace", (1.5, None), [0, 1, 2])
    assert (contents["r"].origin, contents["r"].arguments, contents["r"].state) == ("a.B", (2,), {})
    for content, message in [
        (file(version="2"), "version 2, and this gpcalc reads 1"),
        (file(format="pt"), "did not write"),
        (file(family="orb"), "family, orb, is unknown"),
        (file()[:-5], "truncated or damaged"),
    ]:
        with pytest.raises(ModelError, match=message):
            load_model(ModelSource("mine", content), torch.float32)
