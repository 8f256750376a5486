"""From `gpcalc md --heat-flux` to the conductivity that `gpcalc plot` prints."""

import csv
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
from ase import units
from ase.build import bulk
from ase.io import read

from gpcalc import plot, thermal_conductivity
from gpcalc.cli import options
from tests.toy_models import SoftSpheres


@pytest.mark.slow
def test_two_runs(gpcalc, refusal, pooled, monkeypatch):
    calc = pooled(SoftSpheres, workers=1, dtype="float64")
    calc.close = lambda: None
    monkeypatch.setattr(options, "calculator", lambda _: calc)
    bulk("Ar", a=5.4, cubic=True).repeat(2).write("in.xyz")
    for seed in (1, 2):
        start = f"md in.xyz -o run{seed} --ensemble nve --temperature 300 --seed {seed}"
        gpcalc(f"{start} --timestep 10 --steps 900 --heat-flux 3")
    gpcalc("md -o run1 --resume --steps 1200")

    rows = list(csv.DictReader(Path("run1/heat_flux.csv").read_text().splitlines()))
    assert [float(row["time_ps"]) for row in rows] == pytest.approx([0.03 * n for n in range(401)])
    expected = calc.get_property("heat_flux", read("run1/trajectory.traj")) * 1000 * units.fs
    assert [float(rows[-1][f"flux_{axis}_eV_A_ps"]) for axis in "xyz"] == pytest.approx(expected, rel=1e-8)

    assert str(thermal_conductivity("run1")) in gpcalc("plot run1")
    result = thermal_conductivity(["run1", "run2"])
    assert str(result) in gpcalc("plot run1 run2")
    assert Path("run1/plot.png").stat().st_size > Path("run1/conductivity.png").stat().st_size > 10_000
    (axes,) = plot.conductivity(["run1", "run2"]).axes
    drawn = axes.lines[0].get_ydata()
    assert drawn == pytest.approx(result.running[: len(drawn)]) and len(axes.collections) == 1
    plt.close("all")

    gpcalc("md in.xyz -o plain --ensemble nve --steps 1")
    assert "plain has recorded no heat flux" in refusal("plot run1 plain")
    assert "--heat-flux was 3" in refusal("md -o run1 --resume --heat-flux 4")
