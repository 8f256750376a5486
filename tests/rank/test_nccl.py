"""All ranks take NCCL or none does, and none hangs."""

import warnings

import pytest

from gpcalc import GPCalculator, GPCalcWarning
from tests.helpers import CHECKOUT, assert_same, copper, results
from tests.toy_models import Toy, dense_toy_results

pytestmark = pytest.mark.slow


def always_try_nccl(monkeypatch, folder):
    (folder / "sitecustomize.py").write_text("import tests.rank.stand_in_nccl")
    monkeypatch.setenv("PYTHONPATH", f"{folder}:{CHECKOUT}", prepend=":")


class SaysItsRoute(Toy):
    def forward(self, graph):
        warnings.warn(f"direct: {graph.halo.link.device_group is not None}", stacklevel=1)
        return super().forward(graph)


def warnings_of_a_step(**arguments):
    with pytest.warns(GPCalcWarning) as caught, GPCalculator(SaysItsRoute(), dtype="float64", **arguments) as calc:
        assert_same(results(copper(2), calc), dense_toy_results(copper(2)))
    return "\n".join(sorted({str(warning.message).removeprefix("on a rank: ") for warning in caught}))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("rank 0 raises", "rank 0: RuntimeError: peer access is not supported"),
        ("rank 1 raises", "rank 1: RuntimeError: peer access is not supported"),
        ("rank 1 hangs", "no connection after 4 s"),
    ],
)
def test_all_ranks_fall_back_with_one_warning(monkeypatch, tmp_path, fault, cause):
    always_try_nccl(monkeypatch, tmp_path)
    monkeypatch.setenv("STAND_IN_NCCL", fault)
    warning, route = warnings_of_a_step(workers=2, timeout=4 if "hangs" in fault else 60).splitlines()
    assert warning.startswith("NCCL cannot join the GPUs") and cause in warning
    assert route == "direct: False"


@pytest.mark.parametrize(("switch", "expected"), [("", "direct: True"), ("0", "direct: False")])
def test_all_ranks_join_unless_the_switch_is_off(monkeypatch, tmp_path, switch, expected):
    always_try_nccl(monkeypatch, tmp_path)
    monkeypatch.setenv("STAND_IN_NCCL", "no fault")
    monkeypatch.setenv("GPCALC_NCCL", switch)
    assert warnings_of_a_step(workers=2) == expected
