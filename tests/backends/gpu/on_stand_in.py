"""Replays have what a CUDA graph needs. test_kernels.py runs this file in a process of its own, on the interpreter.

The stand-in device raises if a replay waits for it or copies from the host.
"""

import pytest
import torch
from ase import Atoms

from gpcalc.backends.choice import backend_for, make_workspace
from gpcalc.backends.placement import Placement
from gpcalc.backends.plan import Action, Plan
from gpcalc.transport.link import Link
from tests.backends.gpu import pretend
from tests.backends.gpu.steps import Rank, assert_equals_autograd, moved, sparse_atoms
from tests.models.uma.checkpoints import contents_of, save

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # as when a kernel fails its check


@pytest.fixture(scope="module")
def device():
    return pretend.open_device("cuda", tf32=False)


def evaluate_and_record(rank, atoms):
    """The results, and the operations of the replay that gave them."""
    step = rank.step
    replay = step.replay
    operations = []

    def recorded_replay():
        with pretend.recording() as record:
            replay()
        operations.extend(record)

    step.replay = recorded_replay
    results = rank.evaluate(atoms)
    step.replay = replay
    return results, operations


@pytest.mark.parametrize(("family", "large"), [("sevennet", True), ("mace", False), ("nequix", False)])
def test_launches_depend_neither_on_the_edges_nor_on_the_elements(monkeypatch, device, family, large):
    if large:  # as a rank with many atoms does, it takes several tiles, and computes some arrays twice
        monkeypatch.setattr("gpcalc.backends.gpu.sweeps.TILE", 3)
        monkeypatch.setattr("gpcalc.backends.writer._ATOMS_OF_A_SMALL_RANK", 0)
    rank = Rank(family, device)
    elements = sorted(rank.model.elements)
    atoms = sparse_atoms(elements, rank.model.cutoff)
    assert len(set(atoms.numbers)) >= 3
    rank.rebuild(atoms)
    before, operations = evaluate_and_record(rank, atoms)
    after, later_operations = evaluate_and_record(rank, moved(atoms))
    assert_equals_autograd(before, family, atoms)
    assert_equals_autograd(after, family, moved(atoms))
    assert before.edge_counts.sum() == 4 and after.edge_counts.sum() == 2
    assert operations == later_operations
    assert [operation.name for operation in operations if operation.allocates] == []

    names = [operation.name for operation in operations]
    own = {"sevennet": {"gate"}, "mace": {"linear", "contraction", "repel"}, "nequix": {"gate"}}[family]
    assert own | {"fill_edges", "convolution_reverse", "spread"} <= set(names)

    # One element, and no edge but in the skin.
    atoms.numbers[:] = elements[-1]
    atoms.positions = [(0, 0, 0), (rank.model.cutoff + 0.3, 0, 0), (0, 15, 0), (0, 0, 15), (15, 15, 15)]
    rank.rebuild(atoms)
    lone, lone_operations = evaluate_and_record(rank, atoms)
    assert_equals_autograd(lone, family, atoms)
    assert [operation.name for operation in lone_operations] == names


@pytest.mark.parametrize(
    "options", [{}, {"charge_balanced_channels": [1], "max_neighbors": 1}], ids=["as it is", "balanced and limited"]
)
def test_uma_in_several_tiles_and_chunks(monkeypatch, tmp_path, uma_models, device, options):
    """Balanced channels and the limit on neighbours are ordinary torch operations, which make tensors."""
    monkeypatch.setattr("gpcalc.backends.gpu.sweeps._TILE_FOR_EDGES", 3)
    monkeypatch.setattr("gpcalc.backends.gpu.programs.most_edges_of_a_tile", lambda _: 5)
    monkeypatch.setattr("gpcalc.backends.step_lists._LEAST_SPARE", 0)
    contents = contents_of(uma_models / "fine-tuned.pt")
    contents["model_config"]["backbone"] |= options
    path = save(contents, tmp_path / "mine.pt")
    rank = Rank(path, device)
    atoms = Atoms("OHHCCu", [(0, 0, 0), (1, 0, 0), (0, 1.3, 0), (0, 0.5, 2), (15, 0, 0)], cell=[30] * 3, pbc=True)
    rank.rebuild(atoms)
    rank.evaluate(atoms)  # which prepares the model, as its plan needs
    found, operations = evaluate_and_record(rank, atoms)
    assert_equals_autograd(found, path, atoms)
    assert abs(found.forces).max() > 0.01
    assert any(operation.allocates for operation in operations) == bool(options)


@pytest.mark.parametrize(
    "mistake",
    [lambda rows: float(rows[0]), lambda rows: rows[rows > 0], lambda rows: rows.copy_(torch.ones(3))],
    ids=["a wait", "a shape from values", "a copy from the host"],
)
def test_the_stand_in_notices(device, mistake):
    workspace = make_workspace(fused=True, device=device)
    plan = Plan(workspace, Link(None, workspace.meter))
    rows = torch.ones(3).to(device)
    plan.sweep(range(3), [Action("other", lambda tile, rows: mistake(rows), {"rows": rows})])
    replay = backend_for(device).compile(plan, Placement(plan, results=[]))
    mistake(rows)  # outside a replay it is allowed
    with pytest.raises(AssertionError, match="inside a replay"):
        replay()
