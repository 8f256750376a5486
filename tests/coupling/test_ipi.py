"""The example for i-PI, run by the real i-PI."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from ase import units
from ase.io import read

from tests.helpers import CHECKOUT, sheared

pytestmark = pytest.mark.slow


@pytest.fixture
def ipi(tmp_path, monkeypatch):
    """Runs i-PI in a copy of the example's folder, after replacing pieces of its input."""
    pytest.importorskip("ipi")
    shutil.copytree(CHECKOUT / "examples" / "ipi", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)

    def run(changes):
        text = Path("input.xml").read_text()
        for old, new in changes.items():
            assert old in text
            text = text.replace(old, new)
        Path("input.xml").write_text(text)
        program = Path(sys.executable).with_name("i-pi")
        return subprocess.run([program, "input.xml"], capture_output=True, text=True, timeout=400)

    return run


def test_the_example_gives_hydrogen_its_zero_point_motion(ipi):
    """A classical atom has 39 meV at 300 K. A proton in water has about 150, of which 16 beads reach nine tenths."""
    run = ipi({})
    assert run.returncode == 0, run.stdout + run.stderr
    steps, conserved, kelvin, potential, of_hydrogens, of_oxygens = np.loadtxt("water.out").T
    assert steps[-1] == 200 and kelvin[100:].mean() == pytest.approx(300, rel=0.1)
    assert of_hydrogens[100:].mean() / 16 == pytest.approx(0.135, abs=0.02)
    assert 0.039 < of_oxygens[100:].mean() / 8 < 0.06
    assert np.ptp(conserved) < 0.03 * np.ptp(potential)


@pytest.mark.parametrize("batch_up_to", [500, 0], ids=["side by side", "split in space"])
def test_i_pi_gets_each_beads_energy_forces_and_virial(batch_up_to, ipi, pooled):
    """In a triclinic cell, and with fewer beads than a batch."""
    sheared(read("water.xyz")).write("water.xyz")
    run = ipi(
        {
            "> 200 <": "> 6 <",
            'nbeads="16"': 'nbeads="3"',
            "sevennet-0": f"sevennet-0, dtype: float64, workers: 2, batch_up_to: {batch_up_to}",
            "kinetic_cv{electronvolt}(O)": "virial_md{ev/ang3}",
            'stride="50" format="ase"> positions </trajectory>': """stride="6" format="ase"> positions </trajectory>
                <trajectory filename="forces" stride="6" format="ase"> forces </trajectory>""",
        }
    )
    assert run.returncode == 0, run.stdout + run.stderr
    beads = [read(f"water.bead_{index}.extxyz") for index in range(3)]
    assert abs(beads[0].positions - beads[1].positions).max() > 0.02 and abs(beads[0].cell[2, 1]) > 0.1
    for index, atoms in enumerate(beads):
        atoms.calc = pooled(workers=1, dtype="float64")
        assert read(f"water.forces_{index}.extxyz").get_forces() == pytest.approx(atoms.get_forces(), abs=1e-5)
    last = np.loadtxt("water.out")[-1]
    assert last[3] == pytest.approx(np.mean([atoms.get_potential_energy() for atoms in beads]), abs=1e-5)
    stress = np.mean([atoms.get_stress() for atoms in beads], axis=0)
    assert abs(stress).min() > 1e-3 * units.GPa
    assert last[5:11] / 3 == pytest.approx(-stress[[0, 1, 2, 5, 4, 3]], abs=1e-7)  # i-PI adds up the beads


def test_an_error_ends_i_pi(ipi):
    atoms = read("water.xyz")
    atoms.positions[1] = atoms.positions[0]
    atoms.write("water.xyz")
    run = ipi({"sevennet-0": "sevennet-0, workers: 1"})
    assert run.returncode == 1 and "atoms 0 and 1 are at the same point" in run.stderr
