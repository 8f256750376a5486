"""An evaluator adds up any list of terms, with no driver and no message."""

import pytest
import torch
from numpy.testing import assert_allclose

from gpcalc import InputError
from gpcalc.catalogue.source import resolve_model
from gpcalc.rank.loading import load_model_term
from gpcalc.rank.refusal import Refusal
from gpcalc.rank.terms import ModelTerm
from tests.helpers import RELEASED, torchrun
from tests.rank.on_ranks import Bench, Springs
from tests.toy_models import Toy, dense_toy_results


def test_one_model_against_its_dense_twin():
    bench = Bench()
    bench.info = {}
    totals = bench.evaluate(bench.evaluator([ModelTerm(Toy())]))
    expected = dense_toy_results(bench.atoms)
    assert_allclose(totals.energies, expected["energies"], rtol=0, atol=1e-10)
    assert_allclose(totals.forces, expected["forces"], rtol=0, atol=1e-10)
    assert_allclose(totals.virials / bench.atoms.cell.volume, expected["stresses"], rtol=0, atol=1e-10)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("cutoff", [2.55, Toy.cutoff, 4.6])  # the first and last cut through a shell of neighbours
def test_models_add_up_whatever_their_cutoffs(cutoff, fused):
    Bench(fused=fused).assert_terms_add_up([ModelTerm(Toy())], [ModelTerm(Springs(cutoff))])


def test_dispersion_may_stand_anywhere_in_the_list():
    bench = Bench()
    bench.assert_terms_add_up([bench.d3(), ModelTerm(Toy())], [ModelTerm(Springs(3.0)), bench.d3()])


def test_fused_networks_add_up():
    bench = Bench()
    groups = []
    for family in ("sevennet", "mace"):
        source = resolve_model(RELEASED / f"{family}.safetensors")
        groups.append([load_model_term(source, torch.float64, None, False, bench.workspace, rank=0)])
    longer = ModelTerm(Springs(0.3 + max(term.cutoff for (term,) in groups)))
    common = sorted(set(groups[0][0].elements) & set(groups[1][0].elements))
    bench.atoms.numbers[:] = common[0]
    bench.atoms.numbers[::3] = common[-1]
    bench.assert_terms_add_up(*groups, [longer])


@pytest.mark.slow
def test_terms_add_up_on_two_ranks():
    assert torchrun(2, "-m", "tests.rank.on_ranks").count("[added up with ghosts: True]") == 2


def test_what_the_terms_need_together():
    bench = Bench()
    evaluator = bench.evaluator([ModelTerm(Springs(3.0)), bench.d3()])
    assert evaluator.elements == (1, 29, 47)
    evaluator = bench.evaluator([ModelTerm(Springs(3.0)), ModelTerm(Toy()), ModelTerm(Springs(2.0))])
    assert evaluator.cutoff == Toy.cutoff
    assert evaluator.info_keys == ("stiffness", *Toy.info_keys)


def test_a_model_is_prepared_only_when_its_own_info_changes_and_may_refuse():
    charges = []

    class Fussy(Toy):
        def prepare(self, composition, info):
            charges.append(info["charge"])
            if info["charge"] > 5:
                raise InputError("too much charge")
            super().prepare(composition, info)

    bench = Bench()
    evaluator = bench.evaluator([ModelTerm(Springs(3.0)), ModelTerm(Fussy())])
    bench.evaluate(evaluator)
    bench.info["stiffness"] = 0.1
    before = bench.evaluate(evaluator)
    bench.info["charge"] = 9
    with pytest.raises(Refusal, match="too much charge"):
        bench.evaluate(evaluator)
    bench.info["charge"] = 2
    assert (bench.evaluate(evaluator).energies == before.energies).all()
    assert charges == [2, 9, 2]
