"""The numbers in log.csv, and reading them back from the file as a run or a spreadsheet has saved it."""

import csv
import shutil
import time

import ase.io
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.cluster import Icosahedron
from ase.constraints import FixAtoms

from benchmarks.structures import heat
from gpcalc import CheckpointedRun, InputError
from gpcalc.runs.table import read_log
from tests.helpers import RELEASED, copper, sheared
from tests.runs.test_run import make

RELEASED_LOG = RELEASED / "npt" / "log.csv"
EVERY_STEP = {"frame_interval": 1, "log_interval": 1}


def rows_in(folder):
    return np.genfromtxt(folder / "log.csv", delimiter=",", names=True, ndmin=1)


def assert_describes_the_frames(folder):
    """The stress and the cell of each row, from their definitions."""
    for row, frame in zip(rows_in(folder), ase.io.read(folder / "trajectory.traj", ":"), strict=True):
        kinetic = frame.get_momenta().T @ frame.get_velocities() / frame.get_volume()
        stress = (frame.get_stress(voigt=False) - kinetic) / units.GPa
        for first, second in ("xx", "yy", "zz", "yz", "xz", "xy"):
            expected = stress["xyz".index(first), "xyz".index(second)]
            assert row[f"stress_{first}{second}_GPa"] == pytest.approx(expected, abs=1e-9)
        assert row["pressure_GPa"] == pytest.approx(-np.trace(stress) / 3, abs=1e-9)
        a, b, c = frame.cell
        assert [row["a_A"], row["b_A"], row["c_A"]] == pytest.approx(np.linalg.norm([a, b, c], axis=1))
        for name, (u, v) in {"alpha_deg": (b, c), "beta_deg": (a, c), "gamma_deg": (a, b)}.items():
            assert np.cos(np.radians(row[name])) == pytest.approx(u @ v / np.sqrt(u @ u * (v @ v)), abs=1e-9)


def test_the_new_columns_follow_the_released_ones(tmp_path):
    CheckpointedRun(make("MTKNPT", atoms=sheared(copper(1))), tmp_path, **EVERY_STEP).run(4)
    assert (tmp_path / "log.csv").read_text().startswith(RELEASED_LOG.read_text().splitlines()[0] + ",conserved_eV,")
    assert_describes_the_frames(tmp_path)


@pytest.mark.parametrize("name", ["VelocityVerlet", "Bussi", "NoseHooverChainNVT", "IsotropicMTKNPT", "MTKNPT"])
def test_the_conserved_energy_of_ases_integrators_is_conserved(tmp_path, name):
    CheckpointedRun(make(name), tmp_path, log_interval=1).run(10)
    CheckpointedRun(make(name), tmp_path, log_interval=1, resume=True).run(20)
    rows = rows_in(tmp_path)
    assert np.ptp(rows["conserved_eV"]) < 0.03 * np.ptp(rows["kinetic_eV"])


def test_what_is_not_defined_is_left_empty(tmp_path):
    cluster = heat(Icosahedron("Cu", 2), 300)
    cluster.cell = None
    CheckpointedRun(make("Langevin", atoms=cluster), tmp_path / "cluster").run(0)
    filled = ["step", "time_ps", "temperature_K", "potential_eV", "kinetic_eV", "total_eV", "wall_time_s"]
    (row,) = csv.DictReader((tmp_path / "cluster" / "log.csv").read_text().splitlines())
    assert [name for name, cell in row.items() if cell] == filled and None not in row.values()

    cluster.set_constraint(FixAtoms(range(len(cluster))))
    CheckpointedRun(make("VelocityVerlet", atoms=cluster), tmp_path / "frozen").run(0)
    assert np.isnan(rows_in(tmp_path / "frozen")["temperature_K"]).all()


def test_a_calculator_with_no_free_energy_runs_under_a_chain(tmp_path, monkeypatch):
    monkeypatch.setattr(EMT, "implemented_properties", ["energy", "forces"])
    CheckpointedRun(make("NoseHooverChainNVT"), tmp_path).run(0)
    assert np.isnan(rows_in(tmp_path)["conserved_eV"]).all()


def test_the_wall_time_goes_on_across_resumes_and_leaves_out_the_pauses(tmp_path, monkeypatch):
    clock = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def begin():
        dynamics = make()
        dynamics.attach(lambda: clock.__setitem__(0, clock[0] + 2 * bool(dynamics.nsteps)))
        return CheckpointedRun(dynamics, tmp_path, resume=True, log_interval=1)

    run = begin()
    for steps in (2, 3):
        clock[0] += 500
        run.run(steps)
    clock[0] = 7.0  # another machine
    begin().run(5)
    assert rows_in(tmp_path)["wall_time_s"].tolist() == [0, 2, 4, 6, 8, 10]


def quoted(text):
    return "".join(",".join(f'"{cell}"' for cell in line.split(",")) + "\n" for line in text.splitlines())


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.encode(),
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", ";").replace(".", ",").encode(),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: quoted(text).replace(".", ",").encode(),
        lambda text: f"Silica at 1 GPa,,\n\n{text},,,,,,,,\n\n".encode(),
        lambda text: "".join(",".join([*line.split(",")[::-1], "note"]) + "\n" for line in text.splitlines()).encode(),
        lambda text: f"{text}5,0.005,31".encode(),
    ],
)
def test_a_log_that_was_saved_again_reads_the_same(tmp_path, saved):
    (tmp_path / "log.csv").write_bytes(saved(RELEASED_LOG.read_text()))
    expected = rows_in(RELEASED_LOG.parent)
    found = read_log(tmp_path / "log.csv")
    assert found.keys() == set(expected.dtype.names)
    assert all(np.array_equal(values, expected[name]) for name, values in found.items())


def test_no_number_is_read_from_a_row_that_is_half_written(tmp_path):
    whole, expected = RELEASED_LOG.read_bytes(), rows_in(RELEASED_LOG.parent)
    for size in [0, *range(whole.index(b"\n"), len(whole))]:
        (tmp_path / "log.csv").write_bytes(whole[:size])
        columns = read_log(tmp_path / "log.csv")
        assert len(columns.get("step", ())) >= whole[:size].count(b"\n") - 1
        for name, values in columns.items():
            assert (np.isnan(values) | (values == expected[name][: len(values)])).all()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("302.003488058", '"1,302"', "line 3 of .* has '1,302', which is not a plain number"),
        ("302.003488058", "302.003.488.058", "line 3 of .* separators of thousands"),
        ("302.003488058", "#VALUE!", "line 3 of .* has '#VALUE!'"),
        ("302.003488058", "302,003488058", "line 3 of .* has 10 cells under 9 titles"),
        ("time_ps", "Time", "no rows under a title line with time_ps"),
    ],
)
def test_a_log_that_is_ambiguous_is_refused(tmp_path, old, new, message):
    path = shutil.copy(RELEASED_LOG, tmp_path / "log.csv")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_log(path)
