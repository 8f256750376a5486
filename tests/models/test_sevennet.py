"""SevenNet against the stored results of its makers' code."""

import pytest

from gpcalc import GPCalculator, InputError
from gpcalc.catalogue.entries import find_entry
from gpcalc.testing import check_model
from tests.helpers import output_of, slow, start_python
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


@pytest.fixture(scope="module")
def others(tmp_path_factory):
    return unpack("sevennet", tmp_path_factory.mktemp("sevennet"))


@pytest.mark.parametrize("folder", [REFERENCES, SHARED / "reference"], ids=["own", "shared"])
@pytest.mark.parametrize(
    ("dtype", "kernels", "workers"), [("float32", "fused", 2), ("float64", "fused", 1), slow("float64", "plain", 2)]
)
@pytest.mark.parametrize("model", ["sevennet-0", slow("sevennet-l3i5")])
def test_references(pooled, model, dtype, kernels, workers, folder):
    path = needs(folder / f"{model}.extxyz")
    assert_matches(path, pooled(model, workers=workers, dtype=dtype, kernels=kernels), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "heads"), [("sevennet-0_22may2024", 1), ("sevennet-mf-0", 2)])
def test_the_other_real_models(others, name, heads):
    assert_every_head_matches(name, others, name, heads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "heads"), [("parity", 1), ("ragged", 1), ("omat", 1), ("omni", 3), ("biased", 2), ("perceptron", 1)]
)
def test_other_layouts_by_path(others, layout, heads):
    assert_every_head_matches(others / f"{layout}.pth", others, layout, heads)


@pytest.mark.slow
def test_a_seeded_layout_in_float64(others):
    with GPCalculator(others / "biased.pth", workers=2, dtype="float64", head="high") as calc:
        assert_matches(others / "biased+high.extxyz", calc, "float64")
        assert_hessian_matches_forces(calc)


@pytest.mark.slow
def test_the_physics_suite():
    assert check_model("sevennet-mf-0", head="r2scan") is None


def test_a_head_is_never_guessed():
    heads = ", ".join(map(repr, find_entry("sevennet-mf-0").heads))
    with pytest.raises(InputError, match=f"sevennet-mf-0: its heads are {heads}: choose one with head="):
        GPCalculator("sevennet-mf-0", workers=1).start()


@pytest.mark.slow
def test_the_makers_packages_are_not_imported():
    code = """
        import sys, torch
        from gpcalc.catalogue.source import resolve_model
        from gpcalc.models.load import load_model
        load_model(resolve_model("sevennet-0"), torch.float32)
        print({"sevenn", "e3nn"} & sys.modules.keys())
    """
    assert output_of(start_python(code)).strip() == "set()"
