"""An input gives the same with gpcalc as with LAMMPS's own pair style for the same potential."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpcalc import attach_lammps
from tests.coupling.inputs import crystal, per_atom
from tests.coupling.pairs import ELEMENTS, PAIR_STYLE
from tests.helpers import slow

OUTPUT = """
compute energies all pe/atom
compute stresses all stress/atom NULL virial
compute sums all reduce sum c_energies c_stresses[*]
thermo_style custom step atoms pe ke vol pxx pyy pzz pxy pxz pyz c_sums[*]
"""
NVE = "fix move all nve\n"
TRICLINIC = crystal(tilts="0.4 -0.3 0.2")
GAS = crystal(lattice=8.0)
MOLECULES = crystal(before_box="atom_style molecular", lattice=9.0).replace(
    "create_box 2 box", "create_box 2 box bond/types 1 extra/bond/per/atom 1 extra/special/per/atom 2"
) + ("special_bonds lj 1 1 1\nbond_style zero\nbond_coeff 1 3.8\nmolecule dimer dimer.txt\n")
DIMER = """A dimer\n\n2 atoms\n1 bonds\n\nCoords\n\n1 0 0 0\n2 3.8 0 0\n\nTypes\n\n1 1\n2 1\n\nBonds\n\n1 1 1 2\n"""
DIMERS = MOLECULES + "delete_atoms group all\ncreate_atoms 0 random 20 3 box mol dimer 4 overlap 3.5 units box\n"
GENERAL = """
units metal
lattice custom 5.5 a1 0.7 0.7 0.1 a2 -0.7 0.7 0 a3 0.1 0 1 basis 0 0 0 basis .5 .5 0 basis .5 0 .5 triclinic/general
create_box 2 NULL 0 3 0 3 0 3
create_atoms 1 box basis 2 2
mass 1 39.948
mass 2 83.798
velocity all create 60 13
"""

CASES = {
    "nve": (crystal(), NVE + "run 20"),
    "triclinic npt": (TRICLINIC, "fix move all npt temp 60 60 0.5 tri 500 500 1\nrun 40"),
    "general triclinic": (GENERAL, NVE + "run 20"),
    "slab": (crystal(boundary="p p f"), NVE + "run 20"),
    "shrink-wrapped": (crystal(boundary="s m p"), NVE + "run 20"),
    "minimize": (crystal(), "minimize 0 0 8 100"),
    "minimize after a run": (crystal(), NVE + "run 3\nmin_style fire\nminimize 0 0 15 100"),
    "box/relax": (TRICLINIC, "fix relax all box/relax tri 100 vmax 0.002\nminimize 0 0 8 100"),
    "deform": (TRICLINIC, NVE + "fix pull all deform 1 x erate 0.2 y volume z volume\nrun 30"),
    "deform with flips": (crystal(tilts="1.4 0 0"), NVE + "fix shear all deform 1 xy erate 0.5\nrun 40"),
    "setforce and langevin": (
        crystal(),
        NVE + "group held id 1:30\nfix heat all langevin 60 60 1 5\nfix hold held setforce 0 NULL 0\nrun 20",
    ),
    "shake": (DIMERS, "velocity all create 60 1\n" + NVE + "fix bonds all shake 1e-12 50 0 b 1\nrun 20"),
    "rigid": (DIMERS, "velocity all create 60 1\nfix move all rigid/small molecule\nrun 20"),
    "gaps in the ids": (crystal(), NVE + "run 3\ngroup gone id 2:90:7\ndelete_atoms group gone compress no\nrun 5"),
    "new types": (crystal(), NVE + "run 3\nset atom 5*40 type 2\nrun 5"),
    "deposit and evaporate": (
        GAS,
        NVE + "fix in all deposit 9 1 2 5 region box near 3.5 units box\nfix out all evaporate 3 1 box 6\nrun 20",
    ),
    "from no atoms": (
        GAS + "delete_atoms group all\n",
        NVE + "fix in all deposit 20 1 1 5 region box near 3.5 units box\nrun 25",
    ),
    "replicate": (crystal(), "run 0\nreplicate 1 2 1\n" + NVE + "run 5"),
    "pre no and every": (crystal(), NVE + "run 2\nrun 3 pre no post no\nrun 6 every 2 'set atom 3*9 type 2'"),
    "rerun": (crystal(), NVE + "dump d all custom 4 d.txt id x y z\nrun 8\nundump d\nrerun d.txt last 4 dump x y z"),
    "atom/swap": (crystal(), NVE + "fix mc all atom/swap 2 5 7 300 types 1 2\nrun 10"),
    "semi-grand atom/swap": (
        crystal(),
        NVE + "fix mc all atom/swap 2 5 7 300 types 1 2 semi-grand yes mu 0 0.01\nrun 10",
    ),
    "mol/swap": (DIMERS + "set mol 1*8 type 2\n", "fix mc all mol/swap 1 5 1 2 7 30 ke no\nrun 6"),
    "gcmc": (GAS, NVE + "fix mc all gcmc 2 15 5 1 7 100 -0.085 0.5 overlap_cutoff 2 FULL\nrun 10"),
    # In a trial deletion LAMMPS's pair styles keep the energy within the molecule, so these are longer than the cutoff.
    "gcmc of molecules": (
        DIMERS.replace("dimer.txt", "dimer.txt scale 1.6"),
        "fix mc all gcmc 1 10 5 0 7 100 -0.118 0.5 mol dimer overlap_cutoff 2 FULL\nrun 8",
    ),
    "widom": (GAS, "fix mc all widom 1 20 1 7 100 FULL\nrun 2"),
}


def state(lammps):
    found = {name: per_atom(lammps, name) for name in ("id", "type", "x", "v", "f", "c_energies")}
    found["stresses"] = per_atom(lammps, "c_stresses") / 1e6  # about eV
    if lammps.has_id("fix", "mc"):
        found["counts of trials"] = [lammps.extract_fix("mc", 0, 1, row) for row in range(2)]  # or Widom's results
    return found | lammps.last_thermo()


def assert_same_state(lammps, oracle):
    expected = state(oracle)
    for name, value in state(lammps).items():
        assert_allclose(value, expected[name], rtol=1e-8, atol=1e-8, err_msg=name)


@pytest.mark.filterwarnings("ignore:atoms .* apart")  # Widom's trials land anywhere
@pytest.mark.parametrize("case", [name if name == "triclinic npt" else slow(name) for name in CASES])
def test_an_input_gives_what_lammps_alone_gives(case, attached, new_lammps):
    setup, work = CASES[case]
    Path("dimer.txt").write_text(DIMER)
    oracle = new_lammps()
    oracle.commands_string(setup + PAIR_STYLE + OUTPUT + work.replace("FULL", "full_energy"))
    if "FULL" in work:  # with this style, LAMMPS would not choose full_energy itself
        setup += "pair_style zero 6\npair_coeff * *\n"
    attached.commands_string(setup + OUTPUT + work.replace("FULL", ""))
    assert_same_state(attached, oracle)
    assert abs(oracle.last_thermo()["PotEng"]) > 0.005

    if "swap" in case or "gcmc" in case:  # some trials of each kind were accepted, and some were not
        for row in (2, 4) if "gcmc" in case else (0,):
            tried, accepted = (oracle.extract_fix("mc", 0, 1, row + step) for step in (0, 1))
            assert 0 < accepted < tried
    if "flips" in case:
        assert oracle.extract_box()[2] < 0


@pytest.mark.slow
def test_real_units(attached, new_lammps):
    kcal_per_mol = 96.485332 / 4.184  # in an eV
    in_real_units = PAIR_STYLE.replace("0.0104", f"{0.0104 * kcal_per_mol}").replace(
        "0.0140", f"{0.014 * kcal_per_mol}"
    )
    setup = crystal("real", tilts="0.4 -0.3 0.2")
    work = OUTPUT + "fix move all npt temp 60 60 500 tri 500 500 1000\nrun 20"
    oracle = new_lammps()
    oracle.commands_string(setup + in_real_units + work)
    attached.commands_string(setup + work)
    expected = state(oracle)
    for name, value in state(attached).items():  # the Faraday constant of ASE is that of 2014
        assert_allclose(value, expected[name], rtol=0, atol=2e-7 * np.abs(expected[name]).max(), err_msg=name)


@pytest.mark.slow
def test_fixes_that_leave_the_forces_alone_may_be_older_than_the_attachment(new_lammps, pairs):
    fixes = "fix move all nvt temp 60 60 1\nfix heat all langevin 60 60 1 5\nfix pull all deform 1 x erate 0.1\n"
    oracle, lammps = new_lammps(), new_lammps()
    oracle.commands_string(crystal() + PAIR_STYLE + OUTPUT + fixes + "run 10")
    lammps.commands_string(crystal() + OUTPUT + fixes)
    attach_lammps(lammps, pairs, ELEMENTS)
    lammps.cmd.run(10)
    assert_same_state(lammps, oracle)


@pytest.mark.slow
def test_the_first_run_with_the_model_is_set_up_despite_pre_no(new_lammps, pairs):
    oracle, lammps = new_lammps(), new_lammps()
    oracle.commands_string(crystal() + PAIR_STYLE + OUTPUT + NVE + "run 5")
    lammps.commands_string(crystal() + "pair_style zero 6\npair_coeff * *" + OUTPUT + NVE + "run 0")
    attach_lammps(lammps, pairs, ELEMENTS)
    lammps.command("run 5 pre no post no")
    assert_same_state(lammps, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("read", ["read_restart saved.restart", "units metal\nread_data saved.data"])
def test_a_saved_state_goes_on_after_clear(read, attached, new_lammps):
    first = NVE + "run 4\nwrite_restart saved.restart\nwrite_data saved.data NOCOEFF\nclear\n" + read + "\n"
    second = OUTPUT + NVE + "run 4"
    oracle = new_lammps()
    oracle.commands_string(crystal() + PAIR_STYLE + first.replace("NOCOEFF", "nocoeff") + PAIR_STYLE + second)
    attached.commands_string(crystal() + first.replace("NOCOEFF", "") + second)
    assert_same_state(attached, oracle)


@pytest.mark.slow
def test_a_sum_with_other_terms_can_be_asked_for(attached, new_lammps):
    Path("dimer.txt").write_text(DIMER)
    others = "pair_coeff * * soft 0.01\nbond_style harmonic\nbond_coeff 1 0.5 3.7\n" + OUTPUT + NVE + "run 10"
    oracle = new_lammps()
    lennard_jones = "pair_coeff 1 1 lj/cut 0.0104 3.4\npair_modify pair lj/cut shift yes\n"
    oracle.commands_string(DIMERS + "pair_style hybrid/overlay lj/cut 6 soft 5\n" + lennard_jones + others)
    attached.commands_string(DIMERS + "pair_style hybrid/overlay gpcalc soft 5\npair_coeff * * gpcalc\n" + others)
    assert_same_state(attached, oracle)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["dynamical_matrix", "third_order"])
def test_force_constants(command, attached, new_lammps):
    work = f"group some id 1 2\n{command} some eskm 0.001 file "
    new_lammps().commands_string(crystal() + PAIR_STYLE + work + "expected.txt")
    attached.commands_string(crystal() + work + "found.txt")
    expected = np.loadtxt("expected.txt")[:, -3:]
    assert abs(expected).max() > 1
    assert_allclose(np.loadtxt("found.txt")[:, -3:], expected, atol=1e-4)


@pytest.mark.slow
def test_lammps_has_neighbour_lists_of_its_own(attached, new_lammps):
    work = "compute near all coord/atom cutoff 5.9\ncompute sum all reduce sum c_near\nthermo_style custom c_sum\nrun 0"
    oracle = new_lammps()
    oracle.commands_string(crystal() + PAIR_STYLE + work)
    attached.commands_string(crystal() + work)
    assert attached.last_thermo() == oracle.last_thermo() and oracle.last_thermo()["c_sum"] > 108 * 12
