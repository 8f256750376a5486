"""Evaluators made without a driver, on one rank or, as a script under torchrun, on several."""

import numpy as np
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose

from gpcalc.backends.choice import make_workspace
from gpcalc.catalogue.functionals import resolve_dispersion
from gpcalc.domain.layout import Layout
from gpcalc.domain.structure import Structure
from gpcalc.models.dispersion.term import DispersionTerm
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.terms import D3Term, ModelTerm
from gpcalc.transport.link import Link
from tests.helpers import copper, sheared
from tests.toy_models import Toy


class Springs(torch.nn.Module):
    """Every edge that it is given counts in full, so an edge beyond its cutoff would show. It exchanges and sums."""

    elements = (1, 29, 47, 110)
    info_keys = ("stiffness",)

    def __init__(self, cutoff):
        super().__init__()
        self.cutoff = cutoff

    def forward(self, graph):
        assert graph.info.keys() == {"stiffness"}
        weights = 1 + graph.shifts.abs().sum(dim=1).double() / 10
        stretches = weights * (graph.vectors.norm(dim=1) - 2) ** 2
        strains = stretches.new_zeros(graph.owned).index_add(0, graph.receivers, stretches) / 10
        messages = stretches * graph.exchange(strains)[graph.senders].sin()
        energies = strains.index_add(0, graph.receivers, messages) * graph.sum(strains.sum()).cos()
        return graph.info["stiffness"] * energies


class Bench:
    """One rank's share of a rattled alloy, on which lists of terms can be evaluated."""

    def __init__(self, group=None, fused=True):
        self.workspace = make_workspace(fused)
        self.link = Link(group, self.workspace.meter)
        self.atoms = sheared(copper(2))
        self.atoms.numbers[::3] = 47
        self.info = {"stiffness": 0.7, "charge": 2}
        self.structure = Structure(self.atoms.numbers, self.atoms.positions, self.atoms.cell.array, self.atoms.pbc)
        self.layout = Layout.plan(self.structure, 5.0, self.link.size, "spatial")
        self.ids = self.layout.owned[self.link.rank]
        self.directions = np.random.default_rng(0).normal(size=(len(self.atoms), 2, 3))[self.ids]

    def d3(self):
        parameters = resolve_dispersion({"functional": "pbe", "cutoff": 9, "coordination_cutoff": 7})
        return D3Term(DispersionTerm(parameters, self.workspace))

    def evaluator(self, terms):
        evaluator = Evaluator(terms, skin=0.5, dtype=torch.float64, link=self.link, workspace=self.workspace)
        evaluator.rebuild(
            ids=self.ids,
            numbers=self.atoms.numbers[self.ids],
            positions=self.atoms.positions[self.ids],
            lattice=self.layout.lattice,
            origin=self.layout.origin,
            composition=self.structure.composition(),
        )
        return evaluator

    def evaluate(self, evaluator):
        return evaluator.evaluate(self.atoms.positions[self.ids], self.atoms.cell.array, self.info)

    def results(self, terms):
        evaluator = self.evaluator(terms)
        totals = self.evaluate(evaluator)
        positions = self.atoms.positions[self.ids]
        products = evaluator.hessian_products(positions, self.atoms.cell.array, self.info, self.directions)
        found = {name: getattr(totals, name) for name in ("energies", "forces", "virials", "virial")}
        return found | {"products": products}

    def assert_terms_add_up(self, *groups):
        """All terms in one evaluator give the sum of one evaluator for each group of them."""
        together = self.results([term for group in groups for term in group])
        apart = [self.results(group) for group in groups]
        for name, found in together.items():
            assert all(abs(part[name]).max() > 1e-3 for part in apart), name
            assert_allclose(found, sum(part[name] for part in apart), rtol=1e-10, atol=1e-8, err_msg=name)


def main():
    dist.init_process_group("gloo")
    bench = Bench(dist.group.WORLD)
    bench.assert_terms_add_up([ModelTerm(Springs(3.0))], [ModelTerm(Toy()), bench.d3()], [ModelTerm(Springs(4.1))])
    ghosts = bench.evaluator([ModelTerm(Toy())]).subdomain.plan.ghosts
    print(f"[added up with ghosts: {ghosts > 0}]")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
