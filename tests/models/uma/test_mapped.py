"""A large checkpoint is mapped, and its experts stay with the driver. Here every file counts as large."""

import os
import pickle
import shutil
import signal

import pytest

from gpcalc import GPCalculator, ModelError
from gpcalc.catalogue.source import resolve_model
from gpcalc.models.load import convert_model
from tests.helpers import pids
from tests.models.uma.checkpoints import assert_matches, contents_of, save

pytestmark = pytest.mark.filterwarnings("ignore:.*rank", "ignore:atoms .* apart")
FIRST, SECOND = "0:1", "1:2"  # frames of two compositions


@pytest.fixture(autouse=True)
def every_file_is_large(monkeypatch):
    monkeypatch.setattr("gpcalc.catalogue.source._WORTH_MAPPING", 1)
    monkeypatch.setattr("gpcalc.catalogue.mapped._PIECE", 1000)
    monkeypatch.setattr("gpcalc.catalogue.experts._EXPERTS_AT_ONCE", 3)
    monkeypatch.setattr("gpcalc.catalogue.experts._COLUMNS_AT_ONCE", 500)


@pytest.fixture
def path(uma_models, tmp_path):
    return shutil.copyfile(uma_models / "uma-1.2.pt", tmp_path / "mine.pt")


@pytest.fixture
def labels(uma_models):
    return uma_models / "uma-1.2+omol.traj"


def kill_a_rank(calc):
    os.kill(pids(calc)[1], signal.SIGKILL)
    calc.reset()


def test_what_ranks_get_does_not_grow_with_the_experts(path, tmp_path):
    contents = contents_of(path)
    weights = contents["ema_state_dict"]
    for name in weights:
        if "backbone" in name and name.endswith(".weights"):
            weights[name] = weights[name].repeat(50, 1, 1)
    larger = save(contents, tmp_path / "larger.pt")
    assert larger.stat().st_size > 5 * path.stat().st_size
    few, many = (resolve_model(file).shipment for file in (path, larger))
    assert few.bytes_per_rank == many.bytes_per_rank
    assert len(pickle.dumps(many.for_ranks)) < 1.01 * len(pickle.dumps(few.for_ranks))


@pytest.mark.slow
@pytest.mark.parametrize("converted", [False, True])
def test_a_file_may_be_replaced_or_deleted(uma_models, path, labels, tmp_path, converted):
    if converted:
        content = convert_model(resolve_model(path))
        path = tmp_path / "mine.safetensors"
        path.write_bytes(content)
    with GPCalculator(path, head="omol", workers=2) as calc:
        assert_matches(calc, labels, FIRST)
        shutil.copyfile(uma_models / "rough.pt", tmp_path / "new").replace(path)
        kill_a_rank(calc)
        assert_matches(calc, labels, SECOND)
        path.unlink()
        assert_matches(calc, labels, FIRST)
        assert calc.report().restarts == 1


@pytest.mark.parametrize("change", [pytest.param("overwritten", marks=pytest.mark.slow), "shortened"])
def test_after_a_write_only_the_last_merge_is_left(uma_models, path, labels, change):
    with GPCalculator(path, head="omol", workers=2) as calc:
        assert_matches(calc, labels, FIRST)
        path.write_bytes(b"" if change == "shortened" else path.read_bytes()[::-1])
        with pytest.raises(ModelError, match=r"mine\.pt has changed since this calculator opened it"):
            assert_matches(calc, labels, SECOND)
        kill_a_rank(calc)
        assert_matches(calc, labels, FIRST)
        assert calc.report().restarts == 1


@pytest.mark.slow
def test_a_pickled_calculator_needs_no_file(path, labels):
    pickled = pickle.dumps(GPCalculator(path, head="omol", workers=1))
    path.unlink()
    with pickle.loads(pickled) as calc:
        assert_matches(calc, labels, SECOND)
