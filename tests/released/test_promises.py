"""What a release offered still works, and what it stored still opens. Each folder here is named for its commit."""

import json
import lzma
import re
import shutil

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.md.verlet import VelocityVerlet

from gpcalc import CheckpointedRun, Dynamics, GPCalculator, InputError, plot
from gpcalc.catalogue.entries import find_entry
from gpcalc.cli import options
from gpcalc.cli.main import main
from gpcalc.parallel import Graph, Groups, build_graph
from tests.helpers import RELEASED
from tests.models.uma import checkpoints
from tests.oracles import assert_matches
from tests.released import surface

OFFERED = json.loads((RELEASED / "surface.json").read_text())
RUNS = "nve", "langevin", "bussi", "nose-hoover", "npt", "npt-anisotropic"
MODEL = RELEASED / "sevennet.safetensors"


def test_every_call_still_binds():
    now = surface.callables()
    for name, before in OFFERED["callables"].items():
        after = {argument["name"]: argument for argument in now[name]}
        by_position = [argument["name"] for argument in before if argument["kind"].startswith("POSITIONAL")]
        assert list(after)[: len(by_position)] == by_position, name
        for old in before:
            new = after.pop(old["name"])
            assert new["kind"] in (old["kind"], "POSITIONAL_OR_KEYWORD"), (name, old)
            assert "default" not in old or new["default"] == old["default"], (name, old)
        assert all("default" in added or added["kind"].startswith("VAR") for added in after.values()), name


def test_every_flag_still_parses():
    now = surface.flags()
    for name, old in OFFERED["flags"].items():
        new = now.pop(name)
        assert new["default"] == old["default"] and new["required"] <= old["required"], name
        assert not new["choices"] or (old["choices"] and set(old["choices"]) <= set(new["choices"])), name
        assert new["values"] == old["values"] or (old["values"] != 0 and new["values"] in ("+", "*")), name
    commands = {name.rpartition(" ")[0] for name in OFFERED["flags"]}
    assert not [name for name, added in now.items() if added["required"] and name.rpartition(" ")[0] in commands]


def test_errors_report_keys_and_model_names():
    assert all(set(bases) <= set(surface.errors()[name]) for name, bases in OFFERED["errors"].items())
    assert set(OFFERED["report_keys"]) <= set(surface.report_keys())
    assert all(map(find_entry, [*OFFERED["model_names"], "7net-0", "mace-mpa-0"]))
    assert {"energy", "free_energy", "energies", "forces", "stress", "stresses"} <= {
        *GPCalculator.implemented_properties
    }


def test_the_members_of_a_graph_and_of_groups():
    groups = Groups()
    assert (groups.graph_rank, groups.graph_size, groups.data_rank, groups.data_size) == (0, 1, 0, 1)
    assert groups.mesh is None
    graph = build_graph(groups, [1, 8], [[0, 0, 0], [1, 0, 0]], 2.0, info={"charge": 1})
    assert isinstance(graph, Graph) and (graph.owned, graph.total_atoms, graph.info) == (2, 2, {"charge": 1})
    assert graph.numbers[graph.ids.argsort()].tolist() == [1, 8] and not graph.shifts.any()
    assert graph.vectors[:, 0].tolist() == (graph.ids[graph.senders] - graph.ids[graph.receivers]).tolist()
    assert graph.exchange(torch.ones(2, 3)).shape == (2, 3) and graph.sum(torch.ones(1)).item() == 1


@pytest.mark.filterwarnings("error::gpcalc.GPCalcWarning")
@pytest.mark.parametrize("family", ["sevennet", "mace", pytest.param("nequix", marks=pytest.mark.slow)])
def test_a_converted_model_opens(pooled, family):
    calc = pooled(RELEASED / f"{family}.safetensors", workers=1, dtype="float64")
    assert_matches(RELEASED / f"{family}.extxyz", calc, "float64")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:atoms .* apart")
def test_a_converted_uma_opens(uma_models, tmp_path):
    path = tmp_path / "uma.safetensors"
    path.write_bytes(lzma.decompress((RELEASED / "uma.safetensors.xz").read_bytes()))
    for task in ("omat", "omol"):
        with GPCalculator(path, head=task, workers=1, dtype="float64") as calc:
            checkpoints.assert_matches(calc, uma_models / f"uma-1.2+{task}.traj")


@pytest.fixture
def resume(pooled, monkeypatch, tmp_path):
    """Copies a stored run, and returns the folder and a function that takes it to step 8."""
    calc = pooled(MODEL, workers=1, dtype="float64")
    calc.close = lambda: None
    monkeypatch.setattr(options, "calculator", lambda _: calc)

    def copy(name):
        folder = shutil.copytree(RELEASED / name, tmp_path / name)
        return folder, lambda *words: main(["md", *words, f"-o{folder}", f"-m{MODEL}", "--resume", "--steps", "8"])

    return copy


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_goes_on_as_that_release_would(resume, name):
    folder, go_on = resume(name)
    before = ase.io.read(folder / "trajectory.traj", ":"), (folder / "log.csv").read_text()
    go_on(str(RELEASED / ("fixed.extxyz" if name == "langevin" else "start.extxyz")))
    found, expected = ase.io.read(folder / "final.extxyz"), ase.io.read(RELEASED / f"{name}-at-step-8.extxyz")
    for get in ("get_positions", "get_momenta", "get_cell"):
        np.testing.assert_allclose(getattr(found, get)(), getattr(expected, get)(), rtol=0, atol=1e-6)
    frames = ase.io.read(folder / "trajectory.traj", ":")
    assert [atoms.info["step"] for atoms in frames] == [0, 2, 4, 6, 8] and frames[:3] == before[0]
    log = (folder / "log.csv").read_text()
    assert log.startswith(before[1]) and log.count("\n") == 10
    assert np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1).shape == (9, 9)
    assert len(plot.thermodynamics(folder).axes) == 3 + name.startswith("npt")
    go_on()  # what this release has added to the directory opens too


def test_a_stored_run_goes_on_in_a_script(pooled, tmp_path):
    folder = shutil.copytree(RELEASED / "nve", tmp_path / "nve")
    atoms = ase.io.read(RELEASED / "start.extxyz")
    atoms.calc = pooled(MODEL, workers=1, dtype="float64")
    with pytest.raises(InputError, match="the run used VelocityVerlet, not Dynamics"):
        CheckpointedRun(Dynamics(atoms, units.fs, ensemble="nve"), folder, resume=True)
    CheckpointedRun(VelocityVerlet(atoms, units.fs), folder, resume=True, log_interval=1).run(8)
    expected = ase.io.read(RELEASED / "nve-at-step-8.extxyz")
    np.testing.assert_allclose(atoms.positions, expected.positions, rtol=0, atol=1e-6)
    assert np.loadtxt(folder / "log.csv", delimiter=",", skiprows=1).shape == (9, 9)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("log.csv", lambda content: content[:200] + bytes(50) + content[250:]),
        ("trajectory.traj", lambda content: content.replace(b'"positions.', bytes(11))),
    ],
)
def test_a_stored_run_without_checksums_is_still_checked(resume, name, damage):
    folder, go_on = resume("nve")
    (folder / name).write_bytes(damaged := damage((folder / name).read_bytes()))
    with pytest.raises(SystemExit, match=f"{re.escape(name)} is damaged"):
        go_on()
    assert (folder / name).read_bytes() == damaged


def test_a_stored_run_refuses_another_start(resume, tmp_path):
    other = ase.io.read(RELEASED / "start.extxyz")
    other.positions[2, 0] += 0.01
    other.write(tmp_path / "other.extxyz")
    with pytest.raises(SystemExit, match="began with other positions"):
        resume("npt")[1](str(tmp_path / "other.extxyz"))
