"""Whole distillations at toy size. A test of how good a student is runs on `WorkClock`."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.io import read
from numpy.testing import assert_allclose
from safetensors import safe_open

from benchmarks.structures import water
from gpcalc import Dynamics, GPCalculator, GPCalcWarning, InputError, distil
from gpcalc.distillation import report
from gpcalc.distillation.examination import Comparison, Findings, OuterStep, Run, Speed
from gpcalc.distillation.schooling import example_of
from gpcalc.students.frames import labelled_frame
from tests.backends.gpu.steps import path_of
from tests.distillation.clock import WorkClock
from tests.helpers import copper, wait_until
from tests.oracles import SHARED, needs
from tests.students.seeded import write_student
from tests.toy_models import Toy


def metadata_of(path):
    with safe_open(path, "numpy") as file:
        return file.metadata()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The student is")
def test_a_crystal_is_learnt_and_the_student_goes_on_from_its_failures(pooled, tmp_path, capsys, monkeypatch):
    teacher = pooled(workers=2)
    clock = WorkClock(monkeypatch)
    result = distil(copper(6), teacher, tmp_path / "copper.safetensors", temperature_K=400, minutes=0.5)
    assert 20 < clock.seconds < 30
    assert "in blocks of its lattice" in capsys.readouterr().out
    assert result.verdict in ("good", "unproven") and result.timestep == 2 * units.fs
    assert f"which is {result.speed_up:.3g} times as fast" in result.report
    assert all(word in result.report for word in ("never trained on", "ns/day", "Cu-Cu", "outer step"))
    assert result.picture.stat().st_size > 20_000 and not list(tmp_path.glob("*.npz"))

    frames = read(result.frames, ":")
    assert {(frame.info["labels"], frame.info["teacher"]) for frame in frames} == {("model-labelled", "sevennet-0")}
    assert max(frame.info["temperature_K"] for frame in frames) > 500
    assert_allclose(frames[-1].get_forces(), teacher.get_forces(frames[-1]), atol=1e-4)
    metadata = metadata_of(result.path)
    record = json.loads(metadata["distillation"])
    assert (metadata["base_model"], metadata["licence"]) == ("sevennet-0", "MIT")
    assert (record["elements"], record["temperatures_K"]) == (["Cu"], [400])

    # On a trajectory of this test's own, and then far too shaken. The file names the teacher and the limits.
    atoms = copper(3)
    atoms.calc = GPCalculator(result.path, workers=1)
    failed = tmp_path / "failed.xyz"
    md = Dynamics(atoms, result.timestep, temperature_K=400, seed=0, check_interval=50, failed_frames=failed)
    md.run(349)
    forces = teacher.get_forces(atoms)
    assert np.std(atoms.get_forces() - forces) < 0.15 * np.std(forces) and not failed.exists()
    assert atoms.get_potential_energy() == pytest.approx(teacher.get_potential_energy(atoms), abs=0.01 * len(atoms))
    atoms.rattle(0.2, seed=0)  # just before a check, so that the frame does not depend on the student
    with pytest.warns(GPCalcWarning, match=r"at step 350, the student is out of its range at atom \d+ \(Cu\)"):
        md.run(1)

    hard, crushed = read(failed), copper(3)
    crushed.positions[1] = crushed.positions[0] + [0.55, 0, 0]
    again = {"student": result.path, "frames": [failed, crushed], "minutes": 0.3}
    with pytest.warns(GPCalcWarning, match="will not learn 1 of the 2 frames that were given"):
        better = distil(copper(3), teacher, tmp_path / "better.safetensors", temperature_K=1500, **again)
    given, *sampled = read(better.frames, ":")[len(frames) :]
    assert given.info["sampling"] == "given" and sampled
    assert_allclose(given.get_forces(), hard.get_forces(), atol=1e-3)
    with GPCalculator(better.path, workers=1) as after:
        errors = [np.std(calc.get_forces(hard) - hard.get_forces()) for calc in (atoms.calc, after)]
    assert errors[1] < errors[0]


@pytest.mark.slow
def test_the_command_goes_on_after_a_kill_with_a_committee_and_dispersion(tmp_path, pooled):
    members = [needs(SHARED / "models" / "mace-tutorial" / f"mace02_com{number}_swa.model") for number in (1, 2)]
    molecule("CH3OCH3").write(tmp_path / "ether.xyz")
    command = [sys.executable, "-m", "gpcalc", "distill", "ether.xyz", "-o", "it's small.safetensors", "--workers", "1"]
    command += ["--temperature", "300", "400", "--minutes", "0.6", "--dispersion", "pbe"]
    command += [f"--model={member}" for member in members]
    frames = tmp_path / "it's small.safetensors.frames.xyz"
    with subprocess.Popen(command, cwd=tmp_path) as first:
        wait_until(lambda: frames.exists() and frames.stat().st_size)
        size = frames.stat().st_size
        wait_until(lambda: frames.stat().st_size > size)
        first.send_signal(signal.SIGKILL)
    kept = frames.read_bytes()[:size]
    with frames.open("a") as file:
        file.write("9\nhalf a frame")

    other = subprocess.run([*command, "--seed", "1"], cwd=tmp_path, capture_output=True, text=True)
    assert other.returncode and "differs in its seed" in other.stderr
    second = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert second.returncode == 0, second.stderr
    assert all(words in second.stdout for words in ("Resuming", "At 300 K", "At 400 K", "C-O"))
    assert frames.read_bytes().startswith(kept)
    last = read(frames, ":")[-1]
    assert (last.info["teacher"], last.info["dispersion"]) == ("mace02_com1_swa.model + mace02_com2_swa.model", "pbe")
    each = [pooled(member, workers=1, dispersion="pbe").get_forces(last) for member in members]
    assert_allclose(last.get_forces(), np.mean(each, axis=0), atol=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature_K": [300, 0]}, "numbers above 0"),
        ({"temperature_K": range(1, 20)}, "from 1 to 10"),
        ({"minutes": 0}, "minutes must be a number above 0"),
        ({"minutes": 1e-5}, r"the teacher takes .* s for 24 atoms"),
        ({"structure": Atoms()}, "no atoms"),
        ({"structure": [1, 2]}, "must be ASE's Atoms"),
        ({"structure": Atoms("Es")}, "does not know the element Es"),
        ({"output": "student.pth"}, "no SevenNet"),
        ({"output": "old.safetensors"}, "exists"),
        ({"output": "lost.safetensors"}, r"frames\.xyz exists"),
        ({"output": "damaged.safetensors"}, "is damaged"),
        ({"student": path_of("mace")}, "is no student"),
        ({"student": "old.safetensors", "frames": molecule("CO")}, "does not know the element C"),
        ({"student": "old.safetensors", "output": "old.safetensors", "overwrite": True}, "cannot replace"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(pooled, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_student(tmp_path / "old.safetensors")
    (tmp_path / "lost.safetensors.frames.xyz").touch()
    (tmp_path / "damaged.safetensors.checkpoint.npz").write_text("no archive")
    before = set(tmp_path.iterdir())
    usual = {"structure": water(2), "model": pooled(Toy, workers=1, dtype="float64"), "temperature_K": 300}
    with pytest.raises(InputError, match=message):
        distil(**usual | arguments)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("error", "picoseconds", "instability", "opening"),
    [
        (0.05, 2, None, "The student is good"),
        (0.05, 0.4, None, "The student is unproven: there was time to run it for only 0.4 ps.\nDistil on from it"),
        (0.3, 2, None, "The student is poor: at 300 K, its force error is 30.0% of the forces.\nDistil on from it"),
        (0.05, 2, "it exploded", "The student is unstable: at 300 K, after 2 ps, it exploded.\nDistil on from it"),
    ],
)
def test_the_report_calls_a_student_what_it_is(tmp_path, error, picoseconds, instability, opening):
    example = example_of(labelled_frame(molecule("H2O"), {"energy": 0.0, "forces": np.ones((3, 3))}, {}))
    found = example.labels._replace(forces=example.labels.forces + error)
    comparison = Comparison(300, Run(1, None), Run(picoseconds, None), instability, [example], [found])
    trials = [OuterStep(4, 1, 1e-5), OuterStep(5, 1, -1e-4), OuterStep(6, 1, -1.7e-4)]
    text = report.report_on(Findings(0.5 * units.fs, Speed(9, 0.0432, 0.00216), trials, [comparison]), tmp_path, 10)
    assert text.startswith(opening)
    assert "student: 20 ns/day, which is 20 times as fast" in text and "longest safe outer step is 2.5 fs" in text
