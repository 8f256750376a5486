"""`gpcalc lammps` runs an input."""

import re
import shutil
import sys
from pathlib import Path

import pytest
from ase.io import read

from benchmarks.hosts import Hosts
from tests.coupling.inputs import crystal
from tests.helpers import CHECKOUT, numbers_in, output_of, start_python, torchrun
from tests.oracles import makers_value

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_lammps")]

SILICON = """
units metal
label again
clear
units metal
lattice diamond ${a}
region box block 0 $n 0 $n 0 $n
create_box 1 box
create_atoms 1 box
pair_style sw
pair_coeff * * Si.sw Si
mass 1 28.085
run 0
print "$(atoms) atoms have $(pe/atoms) eV"
next a
jump SELF again
"""


def test_an_input_for_another_potential_gives_the_makers_energy(tmp_path):
    """In a process of its own, which imports no torch, and no LAMMPS before it needs to."""
    (tmp_path / "in.si").write_text(SILICON)
    code = f"""
        import os, sys, psutil
        from gpcalc import attach_lammps
        from gpcalc.cli.main import main
        assert "lammps" not in sys.modules
        os.chdir({str(tmp_path)!r})
        main("lammps in.si --elements Si --replace-pair-style -var a 5.43 5.2 --var n 2 --workers 2".split())
        assert "torch" not in sys.modules
        assert all(link.laddr.ip == "127.0.0.1" for link in psutil.Process().net_connections())
    """
    for text in output_of(start_python(code)), (tmp_path / "log.lammps").read_text():
        usual, squeezed = numbers_in(text, r"(?m)^64 atoms have (\S+) eV")
        assert usual == pytest.approx(makers_value("silicon, eV per atom"), abs=1e-5) and squeezed > usual + 0.05


def test_the_example_under_a_launcher(tmp_path):
    """Only the first task runs LAMMPS."""
    arguments = "lammps", CHECKOUT / "examples" / "silicon.lmp", "--elements", "Si", "--launcher", "attach"
    output = torchrun(2, "-m", "gpcalc", *arguments, cwd=tmp_path)
    (constant,) = numbers_in(output, r"(?m)^lattice constant: (\S+)")
    assert constant == pytest.approx(makers_value("silicon's lattice constant, Å"), abs=0.001)
    assert [atoms.get_chemical_formula() for atoms in read(tmp_path / "silicon.dump", ":")][:5] == ["Si64"] * 5


def test_the_charge_reaches_the_model(toy, gpcalc):
    Path("in.toy").write_text(crystal() + "run 0\nprint $(pe) append energies.txt")
    gpcalc("lammps in.toy --elements Ar Kr --log none --screen none")
    gpcalc("lammps in.toy --elements Ar Kr --log none --screen none --charge -3")
    neutral, charged = map(float, Path("energies.txt").read_text().split())
    assert charged == pytest.approx(neutral - 3) and not Path("log.lammps").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("in.si", "required: --elements"),
        ("absent --elements Si", "cannot read the LAMMPS input absent"),
        ("in.si --elements si", "'si' is not the symbol"),
        ("in.si --elements Si --var a", "--var needs a name and a value"),
        ("in.si --elements Si --log in.si", "in.si is the input"),
        ("in.si --elements Si --log no/log", "there is no directory no"),
        ("in.si --elements Si", "in.si, line 6: ERROR.* illegal variable a"),
        ("in.si --elements Si C --var a 5 --var n 1", "in.si, line 8: give one element for each atom type"),
        ("in.si --elements Si --var a 5 --var n 1", "in.si, line 10: pair_style sw .* --replace-pair-style"),
        ("in.si --elements C --var a 5 --var n 1 --replace-pair-style", "has the elements Si, but gpcalc has C"),
    ],
)
def test_refusals(arguments, message, toy, refusal):
    Path("in.si").write_text(SILICON)
    assert re.search(message, refusal(f"lammps {arguments} --screen none"))
    assert Path("in.si").read_text() == SILICON


def test_several_tasks_need_the_launcher_attach(toy, refusal, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "0")
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    assert "each of these 4 tasks would run the whole input" in refusal("lammps in.si --elements Si")


@pytest.mark.hosts
def test_it_starts_under_another_mpi_than_its_own(tmp_path):
    program = shutil.which("mpirun") or pytest.skip("mpirun is not installed")
    (tmp_path / "in.hello").write_text('print "two is $(1+1)"')
    arguments = "lammps", tmp_path / "in.hello", "--elements", "Si", "--log", "none", "--workers", "1"
    with Hosts(1) as hosts:
        task = sys.executable, "-m", "gpcalc", *map(str, arguments)
        assert "two is 2" in output_of(hosts.start(0, program, "--allow-run-as-root", "-n", "1", *task))


def test_without_lammps_it_says_what_to_install(toy, refusal, monkeypatch):
    Path("in.si").write_text(SILICON)
    monkeypatch.setitem(sys.modules, "lammps", None)
    assert "pip install 'lammps[mpi]'" in refusal("lammps in.si --elements Si")


def test_the_library_of_the_package_mpich_is_loaded_first(toy, refusal, monkeypatch):
    """pip puts it outside site-packages. This one is damaged, so that the attempt shows."""
    Path("in.si").write_text(SILICON)
    Path("site/mpich-5.0.dist-info").mkdir(parents=True)
    Path("site/mpich-5.0.dist-info/RECORD").write_text("../libmpi.so.12,,\n")
    Path("libmpi.so.12").write_text("damaged")
    monkeypatch.syspath_prepend(Path("site").resolve())
    assert re.search(r"cannot be loaded \(.*site/\.\./libmpi\.so\.12", refusal("lammps in.si --elements Si"))
