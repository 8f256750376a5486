"""The physics suite passes sound models, and names what is wrong with others."""

import re

import pytest
import torch

from examples.transformer import Transformer
from gpcalc import ModelError
from gpcalc.testing import check_model
from tests.toy_models import Toy, toy_energies


class Flawed(Toy):
    def __init__(self, *flaws):
        super().__init__()
        self.flaws = flaws

    def forward(self, graph):
        def exchange(rows):
            if "zeros for ghosts" in self.flaws:
                return torch.cat([rows, rows.new_zeros(len(graph.ids) - graph.owned, 3)])
            return rows if "no exchange" in self.flaws else graph.exchange(rows)

        def by_receiver(values):
            return values.new_zeros(graph.owned).index_add(0, graph.receivers, values)

        energies = toy_energies(graph.numbers, graph.receivers, graph.senders, graph.vectors, graph.owned, exchange)
        fading = (self.cutoff - graph.vectors.norm(dim=1)) ** 2
        terms = {
            "prefers x": lambda: by_receiver(fading * graph.vectors[:, 0] ** 2),
            "detached": lambda: by_receiver(fading.detach()),
            "kinked": lambda: by_receiver(fading.sqrt()),
            "mean over edges": lambda: 0 * by_receiver(fading) / by_receiver(fading),
            "sees the skin": lambda: (
                1.0 * (len(graph.ids) > len(torch.cat([graph.senders, torch.arange(graph.owned)]).unique()))
            ),
        }
        return energies + sum(terms[flaw]() for flaw in self.flaws if flaw in terms)


@pytest.mark.slow
def test_the_transformer_passes():
    torch.manual_seed(0)
    assert check_model(Transformer(elements=(1, 8, 29), width=15, heads=3)) is None


@pytest.mark.parametrize(
    ("flaws", "failed"),
    [
        (["no exchange", "prefers x", "kinked"], ["symmetry", "smooth cutoff", "rank count"]),
        (["zeros for ghosts", "detached"], ["finite differences", "rank count"]),
        (["sees the skin"], ["skin"]),
        (["mean over edges"], ["smooth cutoff", "lone atoms"]),
    ],
)
def test_flaws_are_named(flaws, failed):
    with pytest.raises(ModelError) as raised:
        check_model(Flawed(*flaws))
    assert re.findall(r"(?m)^- ([a-z ]+):", str(raised.value)) == failed
    assert ("Did it forget an exchange?" in str(raised.value)) == ("rank count" in failed)
