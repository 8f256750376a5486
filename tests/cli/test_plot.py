"""gpcalc plot, and the same figure from Python."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import ase.io
import matplotlib.pyplot as plt
import numpy as np
import pytest

from gpcalc import CheckpointedRun, InputError, plot
from gpcalc.dynamics.statistics import MeanSquaredDisplacements, RadialDistributions
from gpcalc.runs.checkpoint import Checkpoint
from tests.cli.test_md import command, log, saved_step
from tests.cli.test_starting import snapshot
from tests.helpers import RELEASED, wait_until
from tests.runs.test_diffusion import einstein, free_particles
from tests.toy_models import Nothing

plt.switch_backend("agg")


def panels(folder):
    """For each panel's label, the points of its lines."""
    figure = plot.overview(folder)
    plt.close(figure)
    return {axes.get_ylabel(): [line.get_data() for line in axes.lines] for axes in figure.axes}


def test_all_that_a_run_has_recorded_is_drawn(toy, gpcalc):
    flags = "--ensemble npt --anisotropic --temperature 900 --msd-interval 1 --rdf-interval 5 --rdf-cutoff 4"
    gpcalc(f"md in.traj --repeat 2 1 1 -o $a$ --steps 20 --log-interval 2 {flags}")
    before = snapshot("$a$")
    printed = gpcalc("plot $a$")
    assert re.search(r"saved at step 20 \(0.02 ps\)\n.*\n  C   no coefficient: the run is too short.*\n  O ", printed)
    assert plt.imread("$a$/plot.png").std() > 0.05
    Path("$a$/plot.png").unlink()
    assert snapshot("$a$") == before

    drawn, rows = panels("$a$"), log("$a$")
    curves = [values for lines in drawn.values() for _, values in lines]
    for name in set(rows.dtype.names) - {"step", "time_ps", "kinetic_eV", "wall_time_s"}:
        assert any(np.array_equal(values, rows[name]) for values in curves), name
    ((_, speeds),) = drawn["Speed, ns/day"]
    assert speeds == pytest.approx(2e-6 / (np.diff(rows["wall_time_s"]) / 86400))

    arrays = Checkpoint.load(Path("$a$")).arrays
    lags, of_carbon = drawn["Mean squared displacement, Å²"][0]
    assert lags[:3] == pytest.approx([0.001, 0.002, 0.003])
    assert list(of_carbon) == list(MeanSquaredDisplacements.from_variables(arrays)["C"][1:])
    distances, of_oxygen = drawn["g(r)"][-1]
    assert distances[-1] == pytest.approx(4, abs=0.02)
    assert list(of_oxygen) == list(RadialDistributions.from_variables(arrays)["O", "O"])


def test_a_released_run_with_half_a_row_and_with_damage(gpcalc):
    shutil.copytree(RELEASED / "npt", "run")
    with open("run/log.csv", "a") as file:
        file.write("5,0.005,31")
    assert "has not recorded displacements, as --msd-interval" in gpcalc("plot run -o run.svg")
    drawn = panels("run")
    assert list(drawn) == ["Temperature, K", "Energy, eV", "Pressure, GPa", "Density, g/cm³", "Volume, Å³"]
    assert list(drawn["Temperature, K"][0][1]) == list(log(RELEASED / "npt")["temperature_K"])
    Path("run/checkpoint.npz").write_bytes(b"PK")
    with pytest.warns(UserWarning, match="only the log is read, because .* is damaged"):
        assert panels("run").keys() == drawn.keys()


def test_a_run_with_no_log_and_no_cell(toy, gpcalc, refusal):
    atoms = ase.io.read("in.traj")
    atoms.cell, atoms.pbc = None, False
    atoms.write("in.traj")
    line = "md in.traj --steps 4 --temperature 300 --seed 0 --frame-interval"
    gpcalc(f"{line} 2 --log-interval 2 -o logged")
    gpcalc(f"{line} 2 --log-interval 0 -o frames")
    from_log, from_frames = panels("logged"), panels("frames")
    assert list(from_log) == ["Temperature, K", "Energy, eV", "Conserved energy, eV", "Speed, ns/day"]
    assert list(from_frames) == ["Temperature, K", "Energy, eV"]
    for label, lines in from_frames.items():
        np.testing.assert_allclose(lines, from_log[label], rtol=1e-10)

    gpcalc(f"{line} 0 --log-interval 0 -o nothing")
    assert "has recorded nothing to draw" in refusal("plot nothing")
    with pytest.raises(InputError, match="nothing to draw"):
        plot.overview("nothing")
    assert "--rdf-cutoff needs --rdf-interval" in refusal(f"{line} 0 -o bad --rdf-cutoff 5")
    assert "cell is missing" in refusal(f"{line} 0 -o bad --rdf-interval 5") and not Path("bad").exists()


def test_refusals(refusal):
    shutil.copytree(RELEASED / "nve", "run")
    Path("mine.png").touch()
    before = snapshot("run")
    for line, message in [
        ("absent", "absent is not a directory"),
        (".", "has no checkpoint.npz and no log.csv"),
        ("run -o run/log.csv --overwrite", "must end in one of .png"),
        ("run -o mine.png", "mine.png exists"),
    ]:
        assert message in refusal(f"plot {line}")
    assert snapshot("run") == before


@pytest.mark.slow
def test_the_printed_coefficients_with_no_screen(gpcalc, pooled):
    md = free_particles(pooled(Nothing, workers=1, dtype="float64"), 200, seed=0)
    CheckpointedRun(md, "run", log_interval=100).run(1500)
    environment = os.environ | {"MPLBACKEND": "tkagg", "DISPLAY": ""}
    done = subprocess.run([sys.executable, "-m", "gpcalc", "plot", "run"], env=environment, capture_output=True)
    found = re.findall(r"(\w+) +D = \((\S+) ± (\S+)\)(e\S+) cm²/s", done.stdout.decode())
    assert done.returncode == 0 and len(found) == 2 and b"Langevin's friction" in done.stderr
    for symbol, value, error, power in found:
        assert float(value + power) == pytest.approx(einstein(md.atoms, symbol), abs=float(error + power))


@pytest.mark.slow
def test_a_run_that_is_going_on(gpcalc):
    """The model is a trained one, since with random weights a run of no fixed length may explode."""
    line = f"md {RELEASED / 'start.extxyz'} -o run --workers 1 --temperature 300 --seed 1 --steps 9999999"
    with command(f"{line} --msd-interval 1 --rdf-interval 9 --log-interval 1 --checkpoint-seconds 0.2") as run:
        try:
            wait_until(lambda: saved_step("run") > 20, 120)
            steps = [re.search(r"saved at step ([\d,]+)", gpcalc("plot run"))[1] for _ in range(3)]
            assert run.poll() is None
        finally:
            run.terminate()
            _, said = run.communicate(timeout=60)
    assert run.returncode == 143 and steps[0] != steps[-1], said
