"""gpcalc md from a supercell of its input, and from the last state of another run."""

import json
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import fcc111
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixCom, FixConstraint, FixedPlane
from ase.md.langevin import Langevin

from benchmarks.structures import heat
from gpcalc import CheckpointedRun, Dynamics
from gpcalc.cli import options
from gpcalc.runs.checkpoint import Checkpoint
from tests.cli.test_md import constrain
from tests.dynamics.systems import motion
from tests.helpers import RELEASED
from tests.runs.test_run import make

SMALL_MODEL = RELEASED / "sevennet.safetensors"


def first_frame(folder):
    return ase.io.read(Path(folder, "trajectory.traj"), 0)


def free_coordinates(atoms):
    probe = atoms.copy()
    probe.set_momenta(np.ones((len(atoms), 3)))
    return probe.get_momenta()


@pytest.mark.parametrize(("flag", "counts"), [("2", (2, 2, 2)), ("3 1 2", (3, 1, 2))])
def test_a_supercell_is_ases_own(toy, gpcalc, flag, counts):
    atoms = constrain(FixAtoms([1, -1]), FixCartesian([3], [True, False, True]), FixedPlane([5], [1, 1, 0]))
    gpcalc(f"md in.traj -o run --steps 0 --temperature 300 --repeat {flag}")
    found, expected = first_frame("run"), atoms.repeat(counts)
    np.testing.assert_allclose(found.positions, expected.positions, rtol=0, atol=1e-12)
    assert found.cell == pytest.approx(expected.cell[:]) and list(found.numbers) == list(expected.numbers)
    assert list(found.get_masses()) == list(expected.get_masses()) and found.get_temperature() == pytest.approx(300)
    assert free_coordinates(found) == pytest.approx(np.tile(free_coordinates(atoms), (np.prod(counts), 1)))


@pytest.mark.parametrize(
    ("info", "flags", "expected"),
    [
        ({"charge": -1, "spin": 2}, "", {"charge": -3, "spin": 4}),
        ({"charge": 0, "spin": 1}, "", {"charge": 0, "spin": 1}),
        ({"spin": 0}, "", {"spin": 0}),
        ({"charge": "two", "spin": 3}, "--charge 1 --spin 2", {"charge": 1, "spin": 2}),
    ],
)
def test_the_charge_and_the_spin_are_those_of_the_supercell(toy, gpcalc, info, flags, expected):
    atoms = constrain(FixCom())
    atoms.info = info
    atoms.write("in.traj")
    gpcalc(f"md in.traj -o run --steps 1 --temperature 300 --repeat 1 3 1 --frame-interval 2 {flags}")
    gpcalc("md -o run --resume --steps 2")
    last = ase.io.read("run/trajectory.traj")
    assert last.info == expected | {"step": 2} and [type(item) for item in last.constraints] == [FixCom]


@pytest.mark.parametrize("ensemble", ["--ensemble nve", "--temperature 700 --thermostat bussi"])
def test_copies_do_not_move_alike(toy, gpcalc, ensemble):
    atoms = heat(ase.io.read("in.traj"), 500)
    atoms.set_velocities(atoms.get_velocities() - atoms.get_momenta().sum(axis=0) / atoms.get_masses().sum())
    atoms.write("warm.traj")
    gpcalc(f"md warm.traj -o run --steps 0 --repeat 2 1 1 {ensemble}")
    start = first_frame("run")
    first_copy, second_copy = start.get_momenta().reshape(2, -1)
    assert abs(np.corrcoef(first_copy, second_copy)[0, 1]) < 0.9 and "Drew new velocities" in gpcalc.said
    assert start.get_temperature() == pytest.approx(700 if "700" in ensemble else atoms.get_temperature())
    assert abs(start.get_momenta().sum(axis=0)).max() < 1e-10


def test_copies_at_rest_are_named(toy, gpcalc):
    gpcalc("md in.traj -o run --steps 0 --repeat 2 1 1 --ensemble nve")
    assert "they will move alike for ever" in gpcalc.said


def test_a_resume_checks_the_file_before_its_repeats(toy, gpcalc, refusal):
    line = "md in.traj -o run --resume --temperature 300 --repeat 2 1 1 --steps"
    gpcalc(f"{line} 1")
    assert "24 atoms, nvt" in gpcalc(f"{line} 2")
    gpcalc("md in.traj -o run --resume --steps 3")
    gpcalc("md run/final.extxyz -o run --resume --steps 4")
    gpcalc("md run -o run --resume --steps 5")
    assert "--repeat was [2, 1, 1] in this run" in refusal("md -o run --resume --repeat 2")
    atoms = ase.io.read("in.traj")
    atoms[:6].write("half.traj")
    atoms.positions[2, 0] += 0.01
    atoms.write("in.traj")
    assert "began with other positions" in refusal(f"{line} 6")
    assert "has other atoms" in refusal("md half.traj -o run --resume")


@pytest.mark.parametrize(
    ("atoms", "flag", "message"),
    [
        (Atoms("H2", [(0, 0, 0), (1, 0, 0)], cell=[5, 5, 5]), "2", "not periodic in any direction"),
        (fcc111("Cu", (1, 1, 2), vacuum=5), "2", "not periodic along c: use --repeat 2 2 1"),
        (fcc111("Cu", (1, 1, 2)), "2 2", "one number or three, but has 2"),
        (fcc111("Cu", (1, 1, 2)), "0", "1 or more"),
        (fcc111("Cu", (1, 1, 2)), "1000000 1000000 1", "would make 2,000,000,000,000 atoms"),
        (Atoms("H2", [(0, 0, 0), (1, 0, 0)], cell=[5, 5, 5], pbc=True, constraint=FixBondLength(0, 1)), "2", "FixBond"),
        (Atoms("H", cell=[5, 5, 5], pbc=True, info={"charge": "two"}), "2", "cannot multiply the charge 'two'"),
    ],
)
def test_a_supercell_that_cannot_be_made(refusal, atoms, flag, message):
    atoms.write("in.traj")
    assert message in refusal(f"md in.traj -o run --steps 1 --temperature 300 --repeat {flag}")
    assert not Path("run").exists()


def test_a_supercell_that_only_the_ranks_cannot_hold_is_never_built(toy, refusal, monkeypatch):
    monkeypatch.setattr("gpcalc.cli.supercell.available_memory", lambda: 2**60)
    monkeypatch.setattr(Atoms, "__imul__", None)
    line = "md in.traj -o run --steps 1 --temperature 300 --repeat 10000"
    assert "12,000,000,000,000 atoms need at least" in refusal(line) and not Path("run").exists()


@pytest.fixture
def asked_for(pooled, monkeypatch, gpcalc):
    """Commands run a small stored model, on a pool that stays open. This is what they have last asked for."""
    asked = {}

    def calculator(args):
        asked.update({name: getattr(args, name) for name in options.PHYSICS})
        calc = pooled(SMALL_MODEL, workers=1, dtype="float64")
        calc.close = lambda: None
        calc.parameters |= {name: asked[name] for name in ("model", "head", "dispersion", "dtype")}
        return calc

    monkeypatch.setattr(options, "calculator", calculator)
    return asked


def as_version_1_of_a_script(folder):
    stored = Checkpoint.load(Path(folder))
    kept = ("format", "integrator", "step", "timestep", "marks", "random")
    header = {name: stored.header[name] for name in kept} | {"version": 1, "notes": None}
    np.savez(Path(folder, "checkpoint.npz"), header=np.frombuffer(json.dumps(header).encode(), "u1"), **stored.arrays)


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).iterdir()}


@pytest.mark.parametrize("maker", ["command", "script", "script of version 1"])
def test_a_run_starts_where_another_has_ended(asked_for, gpcalc, pooled, maker):
    atoms = heat(ase.io.read(RELEASED / "fixed.extxyz"), 300)
    atoms.set_masses(atoms.get_masses() * 1.5)
    atoms.info = {"charge": 1, "spin": 2}
    if maker == "command":
        atoms.write("in.traj")
        gpcalc(f"md in.traj -o first --steps 3 --temperature 300 -m {SMALL_MODEL} --dtype float64 --dispersion pbe")
        atoms = Checkpoint.load(Path("first")).atoms()
        assert atoms.positions == pytest.approx(ase.io.read("first/final.extxyz").positions, abs=1e-7)
    else:
        atoms.calc = pooled(SMALL_MODEL, workers=1, dtype="float64")
        atoms.calc.parameters["dispersion"] = "pbe"
        md = Dynamics(atoms, units.fs, temperature_K=300)
        if "version 1" in maker:
            md = Langevin(atoms, units.fs, temperature_K=300, friction=0.1, fixcm=False)
        CheckpointedRun(md, "first").run(3)
        if "version 1" in maker:
            as_version_1_of_a_script("first")

    before = snapshot("first")
    line = "md first -o second --resume --temperature 600 --thermostat bussi --steps"
    gpcalc(f"{line} 1")
    assert f"As in first: --model {SMALL_MODEL} --dispersion pbe --dtype float64\n" in gpcalc.said
    assert (asked_for["model"], asked_for["dispersion"], asked_for["dtype"]) == (str(SMALL_MODEL), "pbe", "float64")
    start = first_frame("second")
    np.testing.assert_array_equal(motion(start), motion(atoms))
    assert list(start.get_masses()) == list(atoms.get_masses()) and start.info == {"charge": 1, "spin": 2, "step": 0}
    assert [list(item.index) for item in start.constraints] == [[0]]
    assert "from step 1 to 2" in gpcalc(f"{line} 2")
    assert snapshot("first") == before


def test_a_run_starts_from_a_released_one_whose_model_has_moved(asked_for, gpcalc, refusal):
    shutil.copytree(RELEASED / "langevin", "first")
    line = "md first -o second --steps 0 --temperature 300"
    assert "sevennet.safetensors, which is no file here: name one with --model" in refusal(line)
    gpcalc(f"{line} -m {SMALL_MODEL} --repeat 1 1 2")
    start, last = first_frame("second"), ase.io.read("first/trajectory.traj")
    assert start.positions == pytest.approx(last.repeat((1, 1, 2)).positions) and asked_for["dtype"] == "float64"
    assert list(start.constraints[0].index) == [0, 6]


def test_a_head_and_a_dispersion_stay_with_their_model(asked_for, gpcalc, refusal):
    shutil.copy(SMALL_MODEL, "model.safetensors")
    flags = "--steps 0 --temperature 300 --overwrite"
    gpcalc(f"md {RELEASED / 'start.extxyz'} -o first {flags} -m model.safetensors --head a --dispersion pbe")
    shutil.copy(RELEASED / "mace.safetensors", "model.safetensors")
    assert "model.safetensors has changed since the run in first" in refusal(f"md first -o second {flags}")
    gpcalc(f"md first -o second {flags} -m model.safetensors")
    assert (asked_for["head"], asked_for["dispersion"]) == (None, None)
    gpcalc(f"md first -o second {flags} -m {SMALL_MODEL} --dispersion r2scan")
    assert (asked_for["head"], asked_for["dispersion"]) == ("a", "r2scan")


def test_what_cannot_be_taken_from_another_run(toy, gpcalc, refusal):
    class Wall(FixConstraint):
        def get_removed_dof(self, atoms):
            return 0

    flags = "--steps 1 --temperature 300"
    CheckpointedRun(make(), "emt", frame_interval=0).run(1)
    before = snapshot("emt")
    assert "does not record a model of gpcalc's: name one with --model" in refusal(f"md emt -o new {flags}")
    assert "for --frame, name emt/trajectory.traj" in refusal(f"md emt -o new --frame 0 {flags}")
    assert "cannot replace emt, which it starts from" in refusal(f"md emt -o ./emt/ -m toy --overwrite {flags}")
    assert snapshot("emt") == before and not Path("new").exists()
    as_version_1_of_a_script("emt")
    gpcalc(f"md emt -o new -m toy {flags}")
    assert "any constraints, charge and spin that its script set are lost" in gpcalc.said

    walled = make()
    walled.atoms.set_constraint(Wall())
    CheckpointedRun(walled, "walled", frame_interval=0).run(1)
    assert "the constraint Wall, which only the script" in refusal(f"md walled -o other -m toy {flags}")
