"""Outputs are what their names say, and keep what the input held."""

import bz2
import gzip
import lzma
import re
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixScaled

pytestmark = pytest.mark.usefixtures("shared_pool")

NOTE = 'from C:\\runs, a "good" one'


@pytest.fixture
def labelled_set(gpcalc, shared_pool):
    """Labels that are the model's results plus known offsets."""
    frames = [bulk("Si", a=a) for a in (5.4, 5.5)]
    for atoms, offset in zip(frames, (0.01, 0.03), strict=True):
        atoms.rattle(0.05)
        atoms.positions = atoms.positions.round(8)
        stress = shared_pool.get_stress(atoms)[[0, 5, 4, 5, 1, 3, 4, 3, 2]].reshape(3, 3)
        energy = shared_pool.get_potential_energy(atoms) - 2 * offset
        atoms.arrays |= {"force": shared_pool.get_forces(atoms) + 0.1, "site": np.array(["top", "007"])}
        atoms.info = {"virial": -(stress + 0.002) * atoms.cell.volume, "head": "pbe", "sources": {"id": [1, 2]}}
        atoms.calc = SinglePointCalculator(atoms, energy=energy, magmoms=[0.5, -0.5])
    ase.io.write("in.xyz", frames)
    return frames


def test_labels_are_kept_under_other_names_and_compared(gpcalc, shared_pool, labelled_set):
    printed = gpcalc("run in.xyz -o out.xyz")
    for found, given in zip(ase.io.read("out.xyz", ":"), labelled_set, strict=True):
        assert found.calc.results.keys() == {"energy", "forces", "stress"}
        assert found.get_potential_energy() == pytest.approx(shared_pool.get_potential_energy(given))
        assert found.info["input_energy"] == given.get_potential_energy()
        assert not {"force", "virial", "head"} & {*found.info, *found.arrays}
        np.testing.assert_allclose(found.arrays["input_force"], given.arrays["force"], atol=1e-8)
        np.testing.assert_allclose(found.info["input_virial"], given.info["virial"])
        assert found.arrays["site"].tolist() == ["top", "007"] and found.arrays["input_magmoms"].tolist() == [0.5, -0.5]
        assert (found.info["input_head"], found.info["sources"]["id"][1]) == ("pbe", 2)
    errors = {name: (float(a), float(b)) for name, a, b in re.findall(r"against (\w+).*MAE (\S+), RMSE (\S+)", printed)}
    assert errors == {"input_energy": (20, 22.36), "input_force": (100, 100), "input_virial": (2, 2)}
    assert "RMSE 10 less the mean offset of 20" in printed

    gpcalc("run out.xyz -o again.xyz")
    again = ase.io.read("again.xyz")
    assert again.info["input_energy"] == labelled_set[1].get_potential_energy()
    assert again.info["input2_energy"] == pytest.approx(again.get_potential_energy())


@pytest.mark.parametrize(("ending", "opener"), [("gz", gzip.open), ("BZ2", bz2.open), ("xz", lzma.open)])
def test_compression(gpcalc, labelled_set, ending, opener):
    gpcalc("run in.xyz -o plain.xyz")
    gpcalc(f"run in.xyz -o out.xyz.{ending}")
    gpcalc(f"relax in.xyz -o POSCAR.{ending} --fmax 9")
    with opener(f"out.xyz.{ending}", "rt") as frames, opener(f"POSCAR.{ending}", "rt") as poscar:
        assert frames.read() == Path("plain.xyz").read_text() and len(ase.io.read(poscar, format="vasp")) == 2


@pytest.mark.parametrize("name", ["out.traj", "out.db", "out.json"])
def test_trajectories_and_databases(gpcalc, shared_pool, labelled_set, name):
    gpcalc(f"run in.xyz -o {name}")
    frames = ase.io.read(name, ":", format=name[4:])
    np.testing.assert_allclose(
        [a.get_forces() for a in frames], [shared_pool.get_forces(a) for a in labelled_set], atol=1e-9
    )
    kept = frames[1].info if name == "out.traj" else ase.db.connect(name).get(2).data
    assert list(kept["site"]) == ["top", "007"] and kept["input_energy"] == labelled_set[1].get_potential_energy()


def test_text_survives(gpcalc):
    Path("in.xyz").write_text(f"2\n{NOTE}\nH 0 0 0 0.10 a\nH 0.8 0 0 -0.10 b\n")
    gpcalc("run in.xyz -o out.xyz")
    atoms = ase.io.read("out.xyz")
    assert atoms.info["comment"] == NOTE
    assert (atoms.arrays["column_5"].tolist(), atoms.arrays["column_6"].tolist()) == (["0.10", "-0.10"], ["a", "b"])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run in.xyz -o out.cif", "cannot hold results"),
        ("run in.xyz -o out.traj.gz", "compressed .traj"),
        ("run in.xyz -o out.csv", "writes no .csv"),
        ("relax in.xyz -o POSCAR", "cannot write this structure to POSCAR as vasp"),
    ],
)
def test_a_name_that_cannot_be_honoured_is_refused_before_the_work(refusal, line, message):
    Atoms("H2", [(0, 0, 0), (0.8, 0, 0)]).write("in.xyz")
    assert message in refusal(line) and [path.name for path in Path().iterdir()] == ["in.xyz"]


@pytest.mark.parametrize("command", ["run", "relax --fmax 99", "md --temperature 10 --steps 1"])
def test_a_charge_or_spin_that_the_model_ignores_is_named(gpcalc, command):
    Atoms("OH", [(0, 0, 0), (1, 0, 0)], info={"spin": 2}).write("in.xyz")
    gpcalc(f"{command} in.xyz -o out --charge -1")
    assert "sevennet-0 does not read a charge, so --charge has no effect" in gpcalc.said
    assert "the spin in the file has no effect" in gpcalc.said and "Read in.xyz, frame 0 of 1: HO" in gpcalc.said


def test_a_constraint_that_the_output_cannot_hold_is_named(gpcalc):
    atoms = bulk("Si")
    atoms.set_constraint(FixScaled(0, [True, True, False]))
    atoms.write("POSCAR")
    gpcalc("run POSCAR -o out.xyz")
    assert "cannot hold the constraint FixScaled" in gpcalc.said
    gpcalc("run POSCAR -o out.traj")
    assert "warning" not in gpcalc.said and isinstance(ase.io.read("out.traj").constraints[0], FixScaled)
