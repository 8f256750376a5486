"""`gpcalc md` with a student, and with heavier hydrogens."""

import re

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.io import read
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks.structures import heat, water
from gpcalc import GPCalcWarning, InputError
from gpcalc.cli.masses import repartition
from gpcalc.runs.checkpoint import Checkpoint
from gpcalc.runs.table import read_log
from tests.students.seeded import write_student

RECORD = {"timestep_fs": 0.25, "safe_inner_steps": 3, "difference_limits": {"H": 1e3, "O": 1e-3}}


@pytest.fixture
def files(tmp_path, toy):
    water(2).write("water.xyz")
    write_student(tmp_path / "student.safetensors", size=0.7, **RECORD)
    write_student(tmp_path / "other.safetensors", size=0.6, timestep_fs=0.5, safe_inner_steps=None)


def test_multiple_time_steps_take_the_students_defaults_and_resume(gpcalc, refusal, files, tmp_path):
    line = "md water.xyz --temperature 300 --seed 1 --inner student.safetensors --log-interval 4 --hydrogen-mass 3"
    gpcalc(f"{line} -o whole --steps 12 --failed-frames whole/failed.xyz")
    assert re.search(r"warning: at step 0, .* at atom (\d+ \(O\)(, | and 2 more))+:", gpcalc.said)
    gpcalc(f"{line} -o parts --steps 5")
    write_student(tmp_path / "other.safetensors", size=0.6, **RECORD)
    assert "was made with inner=" in refusal("md -o parts --resume --steps 12 --inner other.safetensors")
    gpcalc("md -o parts --resume --steps 12")

    whole, parts = (Checkpoint.load(tmp_path / name) for name in ("whole", "parts"))
    assert (whole.header["timestep"], whole.header["setup"]["inner_steps"]) == (0.75 * units.fs, 3)
    assert whole.arrays["masses"][:3] == pytest.approx([12.015, 3, 3])
    for name in ("positions", "momenta", "force_differences"):
        assert_array_equal(parts.arrays[name], whole.arrays[name])
    table, log = read_log(tmp_path / "parts" / "force_differences.csv"), read_log(tmp_path / "parts" / "log.csv")
    assert table["step"].tolist() == list(range(13)) and table["force_difference_rms_eV_A"].min() > 0
    for name in ("time_ps", "force_difference_max_eV_A", "conserved_eV"):
        assert_allclose(log[name], table[name][::4])
    assert read("whole/failed.xyz").info["step"] == 0
    assert "Wrote" in gpcalc("plot whole")


@pytest.mark.slow
def test_a_student_is_checked_by_a_teacher(gpcalc, files, tmp_path):
    checks = "--check-interval 4 --teacher student.safetensors"
    gpcalc(f"md water.xyz -o run --temperature 300 --seed 1 --steps 8 --log-interval 2 --timestep 0.5 {checks}")
    differences = read_log(tmp_path / "run" / "log.csv")["force_difference_rms_eV_A"]
    assert np.isfinite(differences).tolist() == [True, False, True, False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--inner-steps 4", "--inner-steps needs --inner"),
        ("--inner other.safetensors", "no safe outer step was found"),
        ("--inner missing.safetensors", "neither a file nor"),
        ("--teacher sevennet-0", "--teacher needs --check-interval"),
        ("--failed-frames failed.xyz", "need --inner or --check-interval"),
        ("--hydrogen-mass 7", "would leave atom 0, 3, 6"),
    ],
)
def test_refusals(refusal, files, tmp_path, options, message):
    assert message in refusal(f"md water.xyz -o run --temperature 300 --steps 1 {options}")
    assert not (tmp_path / "run").exists()


def test_repartitioning_keeps_each_molecules_mass_and_each_atoms_kinetic_energy():
    atoms = molecule("CH3OH") + Atoms("H2", [(3, 3, 3), (3, 3, 3.74)])
    atoms.cell, atoms.pbc = [9, 9, 9], True
    atoms.wrap()  # so that bonds cross the faces
    before = heat(atoms, 300).copy()
    for _ in range(2):
        repartition(atoms, 3)
    gain = 3 - 1.008
    assert atoms.get_masses() - before.get_masses() == pytest.approx([-3 * gain, -gain, *[gain] * 4, 0, 0])
    assert_allclose(atoms.get_momenta() * atoms.get_velocities(), before.get_momenta() * before.get_velocities())
    with pytest.raises(InputError, match="atom 0 lighter than its hydrogens"):
        repartition(atoms, 4)
    with pytest.warns(GPCalcWarning, match="has no effect"):
        repartition(molecule("CO2"), 3)
