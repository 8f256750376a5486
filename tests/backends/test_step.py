"""The planned step of each family against autograd on the plain layers, and what a replay may do in Python."""

import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from gpcalc.backends import chores, writer
from gpcalc.backends.choice import make_workspace
from gpcalc.backends.cpu import backend as cpu_backend
from gpcalc.backends.plan import Action
from gpcalc.catalogue.source import resolve_model
from gpcalc.domain.lattice import Lattice
from gpcalc.kernels.ops.gate import Activation
from gpcalc.models.load import load_model
from gpcalc.nn.equivariant import stack
from gpcalc.nn.equivariant.perceptron import Perceptron
from gpcalc.rank.evaluator import Evaluator
from gpcalc.rank.planned_term import PlannedTerm
from gpcalc.rank.terms import ModelTerm
from gpcalc.transport.link import Link
from tests.helpers import RELEASED, copper, sheared


def network(path):
    return load_model(resolve_model(path), torch.float64, None, False)


def alloy(model, repeats=2):
    """It has one pair within the reach of any repulsion."""
    atoms = sheared(copper(repeats))
    atoms.numbers = np.resize(sorted(model.elements)[:2], len(atoms))
    atoms.positions[1] = atoms.positions[0] + [0.5, 0.3, 0.1]
    return atoms


def evaluator_of(model, atoms, planned, threads=1):
    workspace = make_workspace(fused=planned, threads=threads)
    term = PlannedTerm(model, model.stack(), torch.float64, workspace, rank=0) if planned else ModelTerm(model)
    evaluator = Evaluator([term], 0.8, torch.float64, Link(None, workspace.meter), workspace)
    rebuild(evaluator, atoms)
    return evaluator


def rebuild(evaluator, atoms):
    lattice = Lattice.from_cell(atoms.cell.array, atoms.pbc)
    composition = dict(zip(*(array.tolist() for array in np.unique(atoms.numbers, return_counts=True)), strict=True))
    evaluator.rebuild(np.arange(len(atoms)), atoms.numbers, atoms.positions, lattice, np.zeros(3), composition)


def assert_plan_equals_autograd(model, atoms, threads=1):
    """One plan serves while edges come and go, the cell changes and atoms are wrapped."""
    planned, oracle = evaluator_of(model, atoms, True, threads), evaluator_of(model, atoms, False)
    edge_counts = set()
    for step in range(3):
        found, expected = (each.evaluate(atoms.positions, atoms.cell.array, {}) for each in (planned, oracle))
        assert np.array_equal(found.edge_counts, expected.edge_counts) and abs(expected.forces).max() > 1e-4
        for name in ("energies", "forces", "virials"):
            exact = getattr(expected, name)
            assert_allclose(getattr(found, name), exact, rtol=0, atol=3e-7 * max(abs(exact).max(), 1), err_msg=name)
        edge_counts.add(tuple(found.edge_counts))
        atoms.rattle(0.05, seed=step)
        atoms.set_cell(1.01 * atoms.cell.array, scale_atoms=True)
        atoms.positions[::5] += atoms.cell[atoms.pbc.argmax()]
    assert len(edge_counts) == 3


@pytest.mark.parametrize(("family", "threads"), [("sevennet", 3), ("nequix", 2)])
def test_each_family(family, threads):
    model = network(RELEASED / f"{family}.safetensors")
    assert_plan_equals_autograd(model, alloy(model), threads)


def test_densities_and_repulsion_with_an_open_direction():
    model = network(RELEASED / "mace.safetensors")
    atoms = alloy(model)
    atoms.pbc[0] = False
    assert model.densities is not None and model.repulsion is not None
    assert_plan_equals_autograd(model, atoms, threads=2)


@pytest.mark.parametrize("name", ["abs", "elu", "relu", "sigmoid", "silu", "ssp", "tanh"])
def test_each_activation_of_a_readout(name):
    model = network(RELEASED / "sevennet.safetensors")
    torch.manual_seed(0)
    matrices = [torch.randn(shape, dtype=torch.float64) for shape in [(1, 11), (11, 5), (5, 1)]]
    model.perceptron = Perceptron(matrices, Activation(name, 1.3)).requires_grad_(False)
    assert_plan_equals_autograd(model, alloy(model))


@pytest.mark.slow
def test_the_plain_chores_give_the_same(monkeypatch):
    """They define what the kernels do, and a GPU runs some of them."""
    used = set()

    def plain_action(phase, chore, constants, arrays):
        used.add(chore.__name__)
        return Action(phase, lambda tile, **tensors: chore(tile, *constants, **tensors), arrays)

    monkeypatch.setattr(cpu_backend, "chore_action", plain_action)
    model = network(RELEASED / "mace.safetensors")
    assert_plan_equals_autograd(model, alloy(model))
    assert {chore.__name__ for chore in (chores.unwrap, chores.select, chores.repel, chores.spread)} < used


@pytest.mark.slow
def test_a_replay_returns_to_python_neither_for_a_layer_nor_for_a_tile():
    def python_calls(model, repeats):
        atoms = alloy(model, repeats)
        evaluator = evaluator_of(model, atoms, planned=True)
        evaluator.evaluate(atoms.positions, atoms.cell.array, {})
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_name) if event == "call" else None)
        try:
            evaluator.evaluate(atoms.positions, atoms.cell.array, {})
        finally:
            sys.setprofile(None)
        return calls

    calls = python_calls(network(RELEASED / "sevennet.safetensors"), repeats=2)
    assert calls == python_calls(network(RELEASED / "mace.safetensors"), repeats=4)
    assert len(calls) < 30


def test_a_plan_is_kept_across_rebuilds_only_while_it_fits_and_changes_no_bit():
    model = network(RELEASED / "sevennet.safetensors")
    atoms = alloy(model)
    evaluator = evaluator_of(model, atoms, planned=True)
    evaluator.evaluate(atoms.positions, atoms.cell.array, {})

    def is_kept_after(change):
        before = evaluator.terms[0].step_for(evaluator.shard)
        change()
        rebuild(evaluator, atoms)
        fresh = evaluator_of(model, atoms, planned=True)
        found, expected = (each.evaluate(atoms.positions, atoms.cell.array, {}) for each in (evaluator, fresh))
        assert np.array_equal(found.forces, expected.forces) and np.array_equal(found.energies, expected.energies)
        return evaluator.terms[0].step_for(evaluator.shard) is before

    assert is_kept_after(lambda: atoms.rattle(0.1))
    assert is_kept_after(lambda: atoms.set_cell(1.3 * atoms.cell.array, scale_atoms=True))
    assert is_kept_after(lambda: atoms.set_pbc([True, False, True]))  # the same cell, with another lattice
    assert not is_kept_after(lambda: atoms.set_cell(0.55 * atoms.cell.array, scale_atoms=True))
    assert not is_kept_after(lambda: atoms.set_atomic_numbers(np.roll(atoms.numbers, 1)))


def test_computing_arrays_twice_to_save_memory_changes_no_bit(monkeypatch):
    model = network(RELEASED / "sevennet.safetensors")
    monkeypatch.setattr(stack, "_BLOCKS_OF_A_DEEP_NETWORK", len(model.blocks))
    assert len(model.blocks) > 1 and model.stack().has_cheap_first_block
    atoms = alloy(model, repeats=1)
    expected = evaluator_of(model, atoms, planned=True).evaluate(atoms.positions, atoms.cell.array, {})
    monkeypatch.setattr(writer, "_ATOMS_OF_A_SMALL_RANK", 0)
    found = evaluator_of(model, atoms, planned=True).evaluate(atoms.positions, atoms.cell.array, {})
    assert np.array_equal(found.forces, expected.forces) and np.array_equal(found.virials, expected.virials)
