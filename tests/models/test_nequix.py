"""Nequix against the stored results of its makers' code."""

import pytest
import torch

from gpcalc import GPCalculator, InputError, ModelError
from gpcalc.catalogue.source import ModelSource
from gpcalc.models.load import load_model
from gpcalc.testing import check_model
from tests.oracles import (
    REFERENCES,
    SHARED,
    assert_every_head_matches,
    assert_hessian_matches_forces,
    assert_matches,
    needs,
    unpack,
)

pytestmark = pytest.mark.filterwarnings("ignore:atoms .* apart")


@pytest.fixture
def real_weights(monkeypatch):
    folder = needs(SHARED / "models")
    monkeypatch.setenv("GPCALC_MODELS", str(folder))
    return folder


def test_a_seeded_network_with_weights_by_element(tmp_path):
    unpack("nequix", tmp_path)
    assert_every_head_matches(tmp_path / "by-element.nqx", tmp_path, "by-element")


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 3])
def test_nequix_mp_1(real_weights, workers):
    with GPCalculator("nequix-mp-1", workers=workers) as calc:
        assert_matches(needs(SHARED / "reference" / "nequix-mp-1.extxyz"), calc, "float32")


@pytest.mark.slow
def test_nequix_oam_1(real_weights):
    assert_every_head_matches("nequix-oam-1", REFERENCES / "nequix", "nequix-oam-1")


@pytest.mark.slow
def test_the_physics_suite_and_a_hessian(real_weights):
    check_model("nequix-mp-1")
    with GPCalculator("nequix-mp-1", workers=2, dtype="float64") as calc:
        assert_hessian_matches_forces(calc)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "truncated or damaged at byte"),
        (lambda content: content[: content.index(b"hidden_irreps") + 20], "do not fit its Nequix configuration"),
        (lambda content: content[:-1] + content[content.rindex(b"\x93NUMPY") :], "more weights than"),
        (
            lambda content: content.replace(b'"radial_mlp_size": 64', b'"radial_mlp_size": 32'),
            r"shape \(8, 64\), not \(8, 32\)",
        ),
        (lambda content: content.replace(b"64x1o", b"64x1e"), "hidden_irreps="),
        (lambda content: content.replace(b'"layer_norm"', b'"other_norm"'), "'layer_norm' is missing"),
        (lambda content: content.replace(b"{", b'{"use_zbl": true, ', 1), "the Nequix option use_zbl"),
        (lambda content: content.replace(b"'<f4'", b"'|O' ", 1), "truncated or damaged"),  # it would be unpickled
    ],
)
def test_damaged_files(real_weights, damage, message):
    content = (real_weights / "nequix-mp-1.nqx").read_bytes()
    with pytest.raises(ModelError, match=rf"mine\.nqx: .*{message}"):
        load_model(ModelSource("mine.nqx", damage(content)), torch.float32)
    with pytest.raises(InputError, match="no heads"):
        load_model(ModelSource("mine.nqx", content), torch.float32, head="pbe")
