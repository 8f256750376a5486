"""gpcalc md. Where many steps are needed, ASE's EMT stands in for the pool."""

import re
import signal
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms

from gpcalc.cli import options
from tests.helpers import wait_until

ENSEMBLES = [
    "--ensemble nve --temperature 500",
    "--temperature 300 900 300",
    "--temperature 300 900 --thermostat bussi",
    "--temperature 300 900 --thermostat nose-hoover",
    "--ensemble npt --temperature 300 900 --pressure -1 3",
    "--ensemble npt --temperature 300 --anisotropic",
]


class StandIn(EMT):
    calls_left = np.inf

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    def calculate(self, *arguments):
        StandIn.calls_left -= 1
        if StandIn.calls_left < 0:
            raise KeyboardInterrupt
        super().calculate(*arguments)


@pytest.fixture
def emt(monkeypatch, gpcalc):
    monkeypatch.setattr(options, "calculator", lambda args: StandIn(model_sha256=args.model))
    monkeypatch.setattr(StandIn, "calls_left", np.inf)
    bulk("Cu", cubic=True).repeat((2, 1, 1)).write("in.extxyz")


def log(folder):
    return np.genfromtxt(Path(folder, "log.csv"), delimiter=",", names=True)


def assert_same_run(first, second, tolerance):
    frames = [ase.io.read(Path(folder, "trajectory.traj"), ":") for folder in (first, second)]
    for ours, theirs in zip(*frames, strict=True):
        assert ours.info["step"] == theirs.info["step"]
        np.testing.assert_allclose(ours.positions, theirs.positions, rtol=0, atol=tolerance)
    for name in set(log(first).dtype.names) - {"wall_time_s"}:
        np.testing.assert_allclose(log(first)[name], log(second)[name], rtol=0, atol=1e4 * tolerance, err_msg=name)


@pytest.mark.parametrize("ensemble", ENSEMBLES)
def test_an_interrupted_run_goes_on_as_if_it_had_not_been(emt, gpcalc, refusal, ensemble):
    line = f"md in.extxyz --steps 24 --seed 3 --timestep 4 --frame-interval 2 --log-interval 1 {ensemble}"
    gpcalc(f"{line} -o whole")
    StandIn.calls_left = 10
    with pytest.raises(SystemExit, match="130"):
        gpcalc(f"{line} -o broken --resume")
    StandIn.calls_left = np.inf
    assert "from step 9 to 24" in gpcalc("md -o broken --resume")
    assert_same_run("whole", "broken", 1e-10)
    assert list(log("broken")["step"]) == [*range(25)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "ensemble",
    ["--thermostat langevin", "--thermostat bussi", "--thermostat nose-hoover", "--ensemble npt --pressure 0 10"],
)
def test_ramps_are_followed(emt, gpcalc, ensemble):
    line = "md in.extxyz -o run --steps 900 --seed 0 --timestep 4 --damping 40 --log-interval 1"
    gpcalc(f"{line} --temperature 200 1000 1000 200 {ensemble}")
    rows = log("run")
    assert rows["temperature_K"][300:600].mean() == pytest.approx(1000, rel=0.2)
    assert rows["temperature_K"][-100:].mean() == pytest.approx(333, rel=0.3)
    if "npt" in ensemble:
        assert rows["pressure_GPa"][-300:].mean() == pytest.approx(8.3, abs=1)


def test_a_run_is_never_overwritten_or_changed_unasked(emt, gpcalc, refusal):
    atoms = ase.io.read("in.extxyz")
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
    assert len(frames) == 5 and not frames[-1].positions[0].any() and frames[-1].get_temperature() > 10
    gpcalc(f"{line} --overwrite")
    assert list(log("run")["step"]) == [0, 10]


@pytest.mark.parametrize(
    "ensemble",
    [
        "--ensemble nve",
        *(f"--temperature 900 {e}" for e in ("--thermostat nose-hoover", "--thermostat bussi", "--ensemble npt")),
    ],
)
def test_a_drift_that_langevin_left_is_removed(emt, gpcalc, ensemble):
    def momentum(folder):
        return np.linalg.norm(ase.io.read(f"{folder}/final.extxyz").get_momenta().sum(axis=0))

    gpcalc("md in.extxyz -o first --steps 20 --temperature 900 --damping 10 --seed 0")
    gpcalc(f"md first/final.extxyz -o second --steps 5 {ensemble}")
    assert momentum("first") > 1 and momentum("second") < 1e-6 and "Removed a drift" in gpcalc.said


def test_a_log_gets_whole_lines_of_progress(emt, gpcalc, monkeypatch):
    monkeypatch.setattr("gpcalc.progress._SECONDS_PER_LINE", 0)
    gpcalc("md in.extxyz -o run --steps 3 --temperature 300")
    assert "\r" not in gpcalc.said and all(f"\nLangevin: {step}/3 [" in gpcalc.said for step in range(4))


def test_a_job_that_began_in_the_meantime_is_left_alone(emt, gpcalc, refusal, monkeypatch):
    line = "md in.extxyz -o run --resume --temperature 300 --steps"

    def slow_to_load(args):
        monkeypatch.setattr(options, "calculator", lambda args: StandIn(model_sha256=args.model))
        gpcalc(f"{line} 20")
        return options.calculator(args)

    monkeypatch.setattr(options, "calculator", slow_to_load)
    assert "another job has written" in refusal(f"{line} 10")
    assert list(log("run")["step"]) == [0, 10, 20] and Path("run/final.extxyz").exists()


@pytest.mark.slow
def test_real_kills(gpcalc):
    """SIGTERM saves the last step. SIGKILL leaves frames beyond the checkpoint, which the resume cuts off."""
    bulk("Si", cubic=True).write("in.extxyz")
    line = "md in.extxyz --steps 300 --temperature 300 900 --seed 1 --workers 1 --threads 1 --dtype float64"
    line += " --frame-interval 1 --log-interval 1 --resume"
    gpcalc(f"{line} -o whole")
    path, starts, saved = Path("broken/log.csv"), [], []
    for number, rows in ((signal.SIGTERM, 60), (signal.SIGKILL, 150)):
        command = [sys.executable, "-u", "-m", "gpcalc", *line.split(), "-o", "broken"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
            wait_until(lambda: path.exists() and path.read_text().count("\n") > rows, 120)  # noqa: B023
            run.send_signal(number)
            printed, said = run.communicate()
        starts.append(printed.split()[-3])
        saved += re.findall(r"step (\d+) is saved in broken. To go on, run: gpcalc md --resume --output=broken", said)
        assert run.returncode == (143 if number == signal.SIGTERM else -9)
    assert starts[0] == "0" and int(starts[1]) >= 58 and saved == starts[1:]
    assert f"from step {starts[1]} to 300" in gpcalc(f"{line} -o broken")
    assert_same_run("whole", "broken", 1e-9)
