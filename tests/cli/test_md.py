"""gpcalc md. Most tests run the toy model on a shared pool."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.constraints import FixAtoms, FixCom, FixedPlane, FixScaled

from gpcalc import Dynamics
from gpcalc.cli import options
from gpcalc.runs import outputs
from gpcalc.runs.checkpoint import Checkpoint
from tests.helpers import wait_until

ENSEMBLES = [
    "--ensemble nve --temperature 500",
    "--temperature 300 900 300",
    "--temperature 300 900 --thermostat bussi",
    "--temperature 300 900 --thermostat nose-hoover",
    "--ensemble npt --temperature 300 900 --pressure -1 3",
    "--ensemble npt --temperature 300 --anisotropic",
]


def log(folder):
    return np.genfromtxt(Path(folder, "log.csv"), delimiter=",", names=True)


def assert_same_run(first, second, tolerance):
    frames = [ase.io.read(Path(folder, "trajectory.traj"), ":") for folder in (first, second)]
    for ours, theirs in zip(*frames, strict=True):
        assert ours.info["step"] == theirs.info["step"]
        np.testing.assert_allclose(ours.positions, theirs.positions, rtol=0, atol=tolerance)
    for name in set(log(first).dtype.names) - {"wall_time_s"}:
        np.testing.assert_allclose(log(first)[name], log(second)[name], rtol=0, atol=1e4 * tolerance, err_msg=name)


def constrain(*constraints):
    atoms = ase.io.read("in.traj")
    atoms.constraints = list(constraints)
    atoms.write("in.traj")
    return atoms


def interrupt_at(monkeypatch, step):
    """Ctrl-C comes once, while that step's row is being written."""
    write_row = outputs.write_row

    def write_and_interrupt(folder, row):
        if row["step"] == step:
            monkeypatch.setattr(outputs, "write_row", write_row)
            raise KeyboardInterrupt
        return write_row(folder, row)

    monkeypatch.setattr(outputs, "write_row", write_and_interrupt)


@pytest.mark.parametrize(
    ("ensemble", "with_ase"), [*((each, False) for each in ENSEMBLES), *((each, True) for each in ENSEMBLES[:4])]
)
def test_an_interrupted_run_goes_on_as_if_it_had_not_been(toy, gpcalc, monkeypatch, ensemble, with_ase):
    if with_ase:
        monkeypatch.setattr("ase.__version__", "3.30.0")  # an older chain is refused, though it resumes as well
        constrain(FixedPlane([0], [1, 1, 0]))
    line = f"md in.traj --steps 12 --seed 3 --timestep 2 --frame-interval 2 --log-interval 1 {ensemble}"
    gpcalc(f"{line} -o whole")
    interrupt_at(monkeypatch, 6)
    with pytest.raises(SystemExit, match="130"):
        gpcalc(f"{line} -o broken --resume")
    assert f"from step {5 if with_ase else 6} to 12" in gpcalc("md -o broken --resume")
    assert ("goes on with ASE's" in gpcalc.said) == with_ase
    assert_same_run("whole", "broken", 1e-10 if with_ase else 0)
    assert list(log("broken")["step"]) == [*range(13)]


@pytest.mark.parametrize(
    ("flags", "arguments"),
    [
        ("--ensemble nve", {"ensemble": "nve"}),
        ("--temperature 300 0 --damping 30", {"temperature_K": [300, 0], "damping": 30 * units.fs}),
        ("--temperature 300 --thermostat bussi", {"temperature_K": 300, "thermostat": "bussi"}),
        (
            "--ensemble npt --temperature 300 --pressure 1 4 --anisotropic",
            {"ensemble": "npt", "temperature_K": 300, "pressure_GPa": [1, 4], "anisotropic": True},
        ),
    ],
)
def test_the_flags_are_the_arguments_of_dynamics(toy, gpcalc, flags, arguments):
    gpcalc(f"md in.traj -o run --steps 6 --seed 4 --timestep 2 --frame-interval 6 {flags}")
    atoms, last = ase.io.read("run/trajectory.traj", ":")
    atoms.calc = toy
    Dynamics(atoms, 2 * units.fs, seed=4, **arguments).run(6)
    np.testing.assert_allclose(last.positions, atoms.positions, rtol=0, atol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ensemble", "with_ase"),
    [
        *((f"--thermostat {name}", with_ase) for name in ("langevin", "bussi") for with_ase in (False, True)),
        ("--thermostat nose-hoover", False),
        ("--ensemble npt --pressure 5 15", False),
    ],
)
def test_ramps_are_followed(toy, gpcalc, ensemble, with_ase):
    if with_ase:
        constrain(FixedPlane([0], [1, 1, 0]))
    line = "md in.traj --repeat 2 2 1 -o run --steps 900 --seed 0 --timestep 2 --damping 10 --log-interval 1"
    gpcalc(f"{line} --temperature 200 1000 1000 200 {ensemble}")
    rows = log("run")
    assert rows["temperature_K"][300:600].mean() == pytest.approx(1000, rel=0.2)
    assert rows["temperature_K"][-100:].mean() == pytest.approx(333, rel=0.3)
    if "npt" in ensemble:
        assert rows["pressure_GPa"][-300:].mean() == pytest.approx(13.3, abs=1)


def test_selective_dynamics_runs_on_ases_integrator(toy, gpcalc, refusal):
    start = constrain(FixScaled([0, 1], [True, False, True]))
    start.write("POSCAR")
    line = "md POSCAR -o run --steps 5 --temperature 900 --frame-interval 5"
    assert "FixScaled needs ASE's integrator, which has no --msd-interval" in refusal(f"{line} --msd-interval 1")
    gpcalc(line)
    assert "cannot keep the constraint FixScaled, so the run uses ASE's integrator" in gpcalc.said
    first, last = ase.io.read("run/trajectory.traj", ":")
    moves = abs(first.cell.scaled_positions(last.positions - first.positions))[:2]
    assert moves[:, [0, 2]].max() < 1e-12 < 1e-5 < moves[:, 1].min()


@pytest.mark.parametrize(
    ("atoms", "flags"),
    [
        (Atoms("O"), "--temperature 300"),
        (Atoms("O"), "--temperature 300 --thermostat nose-hoover"),
        (Atoms("O", cell=[3, 3, 3], pbc=True), "--temperature 300 --ensemble npt"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)]), "--ensemble nve"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)]), "--temperature 0"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)]), f"--temperature 300 --seed {2**80}"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)]), "--temperature 300 900 --steps 0"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)], constraint=FixCom()), "--temperature 300 --thermostat bussi"),
        (Atoms("O2", [(0, 0, 0), (2, 0, 0)], constraint=FixAtoms([0, 1])), "--temperature 300"),
    ],
)
def test_unusual_inputs_run_and_resume(toy, gpcalc, atoms, flags):
    atoms.write("in.traj")
    gpcalc(f"md in.traj -o run --steps 2 --log-interval 2 {flags}")
    gpcalc("md -o run --resume --steps 4")
    assert list(log("run")["step"]) == [0, 2, 4] and np.isfinite(log("run")["conserved_eV"]).all()


def test_an_explosion_is_named_and_the_last_good_step_is_kept(toy, gpcalc, refusal):
    message = refusal("md in.traj -o run --steps 500 --ensemble nve --temperature 300 --timestep 60 --seed 0")
    stored = Checkpoint.load(Path("run"))
    assert re.search(rf"step {stored.header['step'] + 1}\b.*atoms? \d+", message) and stored.header["step"] > 0
    assert np.isfinite(stored.arrays["momenta"]).all() and not Path("run/final.extxyz").exists()
    assert refusal("md -o run --resume") == message
    gpcalc("md run -o calmer --model toy --steps 3 --ensemble nve --temperature 300 --timestep 0.5")
    assert "is not finished" in gpcalc.said


def test_a_run_is_never_overwritten_or_changed_unasked(toy, gpcalc, refusal):
    atoms = ase.io.read("in.traj")
    atoms.set_constraint(FixAtoms([0]))
    atoms.write("POSCAR")
    bulk("Ag").write("other.extxyz")
    line = "md POSCAR -o run --steps 10 --temperature 300 --frame-interval 5"
    gpcalc(line)
    before = {path: path.read_bytes() for path in Path("run").glob("[a-z]*")}
    assert "already holds a run" in refusal(line)
    assert "--temperature was [300.0] in this run" in refusal("md -o run --resume --temperature 400")
    assert "not the model that the run" in refusal("md -o run --resume --model sevennet-l3i5")
    assert "other atoms than other.extxyz" in refusal("md other.extxyz -o run --resume")
    atoms.positions[3, 1] += 0.01
    atoms.write("moved.extxyz")
    assert "other positions or another cell than moved.extxyz" in refusal("md moved.extxyz -o run --resume")
    assert "is at step 10, past --steps 5" in refusal("md -o run --resume --steps 5")
    assert before == {path: path.read_bytes() for path in before} and len(before) == 4

    gpcalc("md run/final.extxyz -o run --resume --steps 15 --trust-checkpoint")
    gpcalc("md POSCAR -o run --resume --steps 20")
    frames = ase.io.read("run/trajectory.traj", ":")
    assert (
        len(frames) == 5
        and (frames[-1].positions[0] == frames[0].positions[0]).all()
        and frames[-1].get_temperature() > 10
    )
    gpcalc(f"{line} --overwrite")
    assert list(log("run")["step"]) == [0, 10]


@pytest.mark.parametrize(
    "ensemble",
    [
        "--ensemble nve",
        *(f"--temperature 900 {e}" for e in ("--thermostat nose-hoover", "--thermostat bussi", "--ensemble npt")),
    ],
)
def test_a_drift_that_langevin_left_is_removed(toy, gpcalc, ensemble):
    def momentum(folder):
        return np.linalg.norm(ase.io.read(f"{folder}/final.extxyz").get_momenta().sum(axis=0))

    gpcalc("md in.traj -o first --steps 20 --temperature 900 --damping 10 --seed 0")
    gpcalc(f"md first/final.extxyz -o second --steps 5 {ensemble}")
    assert momentum("first") > 1 and momentum("second") < 1e-6 and "Removed a drift" in gpcalc.said


def test_a_log_gets_whole_lines_of_progress(toy, gpcalc, monkeypatch):
    monkeypatch.setattr("gpcalc.runtime.bars._SECONDS_PER_LINE", 0)
    gpcalc("md in.traj -o run --steps 3 --temperature 300 --log-interval 1")
    assert "\r" not in gpcalc.said and all(f"\nDynamics: {step}/3 [" in gpcalc.said for step in range(4))


def test_a_job_that_began_in_the_meantime_is_left_alone(toy, gpcalc, refusal, monkeypatch):
    line = "md in.traj -o run --resume --temperature 300 --steps"

    calculator = options.calculator

    def slow_to_load(args):
        monkeypatch.setattr(options, "calculator", calculator)
        gpcalc(f"{line} 20")
        return options.calculator(args)

    monkeypatch.setattr(options, "calculator", slow_to_load)
    assert "another job has written" in refusal(f"{line} 10")
    assert list(log("run")["step"]) == [0, 10, 20] and Path("run/final.extxyz").exists()


def command(line, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-u", "-m", "gpcalc", *line.split()], **pipes, **options)


@pytest.mark.slow
def test_real_kills(gpcalc):
    """SIGTERM saves the last step. SIGKILL leaves frames beyond the checkpoint, which the resume cuts off."""
    bulk("Si", cubic=True).write("in.extxyz")
    line = "md in.extxyz --steps 300 --temperature 300 900 --seed 1 --workers 1 --threads 1 --dtype float64"
    line += " --frame-interval 1 --log-interval 1 --resume"
    gpcalc(f"{line} -o whole")
    path, starts, saved = Path("broken/log.csv"), [], []
    for number, rows in ((signal.SIGTERM, 60), (signal.SIGKILL, 150)):
        with command(f"{line} -o broken") as run:
            wait_until(lambda: path.exists() and path.read_text().count("\n") > rows, 120)  # noqa: B023
            run.send_signal(number)
            printed, said = run.communicate()
        starts.append(printed.split()[-3])
        saved += re.findall(r"step (\d+) is saved in broken. To go on, run: gpcalc md --resume --output=broken", said)
        assert run.returncode == (143 if number == signal.SIGTERM else -9)
    assert starts[0] == "0" and int(starts[1]) >= 58 and saved == starts[1:]
    assert f"from step {starts[1]} to 300" in gpcalc(f"{line} -o broken")
    assert_same_run("whole", "broken", 0)
    assert (np.diff(log("broken")["wall_time_s"]) > 0).all()


def saved_step(folder):
    stored = Checkpoint.load(Path(folder))
    return -1 if stored is None else stored.header["step"]


@pytest.mark.slow
def test_real_kills_far_from_any_row_lose_no_statistics(gpcalc):
    """Each signal goes to the whole group of processes, as from a terminal or a scheduler."""
    bulk("Si", cubic=True).write("in.extxyz")
    line = "md in.extxyz --repeat 2 1 1 --ensemble npt --temperature 900 --seed 1 --workers 2"
    line += " --msd-interval 2 --rdf-interval 5 --frame-interval 1000000 --log-interval 1000000 --resume"
    step = 0
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        with command(f"{line} --steps 999999 -o broken --checkpoint-seconds 0.5", process_group=0) as run:
            wait_until(lambda: saved_step("broken") > step + 20, 120)  # noqa: B023
            os.killpg(run.pid, number)
            printed, said = run.communicate(timeout=60)
        assert run.returncode == status and f"from step {step} to" in printed and "Traceback" not in said
        step = saved_step("broken")
        assert number == signal.SIGKILL or f"step {step} is saved" in said

    stored = []
    for folder in ("broken", "whole"):
        gpcalc(f"{line} --steps {step + 10} -o {folder}")
        stored.append(Checkpoint.load(Path(folder)).arrays)
    assert stored[0].keys() == stored[1].keys() and stored[0]["msd_samples"] == step // 2 + 6
    for name in stored[0].keys() - {"ramp_steps"}:
        np.testing.assert_array_equal(stored[0][name], stored[1][name], err_msg=name)
