"""Whatever LAMMPS would compute without the model is refused by name."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from gpcalc import GPCalcWarning, InputError, attach_lammps
from gpcalc.coupling import rules
from gpcalc.coupling.session import Session
from tests.coupling.inputs import crystal
from tests.coupling.pairs import ELEMENTS, PAIR_STYLE
from tests.helpers import CHECKOUT

pytestmark = pytest.mark.slow


def energy(lammps, text=""):
    lammps.commands_string(text + "\nrun 0")
    return lammps.get_thermo("pe")


@pytest.fixture
def expected(new_lammps):
    """The crystal's energy, from LAMMPS alone."""
    return pytest.approx(energy(new_lammps(), crystal() + PAIR_STYLE), abs=1e-10)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fix mc all sgcmc 1 0.1 300 0", "fix sgcmc: it would judge its trial moves without"),
        ("fix mc all ${style} 1 0.001", "fix numdiff: it would displace"),
        ('if "1 > 0" then "compute j all heat/flux a b c"', "compute heat/flux: per-atom virials give the wrong"),
        ("compute s all centroid/stress/atom NULL", "compute centroid/stress/atom"),
        ("compute e all group/group all", "compute group/group"),
        ("compute s all stress/atom NULL pair bond", "stress/atom with the keyword pair would leave out the model"),
        ("neigh_modify delay 0 exclude type 1 2", "neigh_modify exclude"),
        ("unfix gpcalc", "fix gpcalc is gpcalc's own"),
        ("fix_modify gpcalc virial no", "fix gpcalc is gpcalc's own"),
        ("pair_style lj/cut 6", "pair_style lj/cut is a second potential"),
        ("pair_style e3gnn", "pair_style e3gnn is a second potential"),
        ("pair_style hybrid gpcalc lj/cut 6", "cannot be a part of pair_style hybrid"),
        ("run 4 every 2 'pair_style lj/cut 6'", "pair_style within run ... every"),
        ("run 4 every 2 \"if '1 > 0' then 'jump SELF'\"", "jump within run ... every"),
        ("run 4 every 2 'fix mc all hmc 1 2 300'", "fix hmc"),
        ("run 4 every 2 'fix mc all widom 1 2 1 7 100'", "fix widom needs full_energy"),
        ("partition yes 1 run 0", "the command partition"),
        ("velocity all nonsense", "ERROR: .*velocity"),
    ],
)
def test_a_command_is_refused_and_changes_nothing(line, message, attached, expected):
    attached.commands_string(crystal() + "variable style string numdiff")
    with pytest.raises(InputError, match=message):
        attached.command(line)
    assert energy(attached) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (crystal("lj"), "needs units metal or units real, but LAMMPS has units lj"),
        ("units metal\ndimension 2\nregion b block 0 9 0 9 -1 1\ncreate_box 2 b", "dimension 2"),
        ("units metal\nregion b block 0 9 0 9 0 9\ncreate_box 3 b", "LAMMPS has 3, for Ar Kr"),
        (crystal() + "run_style respa 2 2", "run_style respa"),
        (crystal() + PAIR_STYLE, "pair_style lj/cut is a second potential"),
        (crystal(before_box="atom_style bond") + "bond_style harmonic", "bond_style harmonic would be added"),
        (crystal(before_box="atom_style charge") + "kspace_style ewald 1e-4", "kspace_style ewald would be added"),
        (crystal() + "fix d all numdiff/virial 1 1e-5", "fix numdiff/virial"),
        (crystal() + "pair_style zero 6\ncompute e all pair zero", "compute pair: it asks the pair style"),
    ],
    ids=lambda value: value[:20] if "\n" not in value else "",
)
def test_a_setting_is_refused_whether_it_comes_before_or_after_the_attachment(
    text, message, attached, new_lammps, pairs
):
    with pytest.raises(InputError, match=message):
        attached.commands_string(text + "\nrun 0")
    earlier = new_lammps()
    earlier.commands_string(text)
    with pytest.raises(InputError, match=message):
        attach_lammps(earlier, pairs, ELEMENTS)
    assert not earlier.has_id("fix", "gpcalc") and "command" not in vars(earlier)


@pytest.mark.parametrize("fix", ["setforce 0 0 0", "npt temp 60 60 1 iso 0 0 1", "ave/time 1 1 1 c_thermo_pe"])
def test_a_fix_that_would_act_before_the_model_is_refused(fix, new_lammps, pairs, expected):
    lammps = new_lammps()
    lammps.commands_string(crystal(before_box="package omp 1\nsuffix omp") + f"fix early all {fix}")
    with pytest.raises(InputError, match=rf"fix early \({fix.split()[0]}\) would act before"):
        attach_lammps(lammps, pairs, ELEMENTS)
    lammps.command("unfix early")
    attach_lammps(lammps, pairs, ELEMENTS)
    assert energy(lammps, f"fix early all {fix}") == expected


def test_the_rules_name_styles_that_lammps_has_and_the_manual_lists_them(new_lammps):
    lammps = new_lammps()
    page = (CHECKOUT / "docs" / "lammps.md").read_text()
    styles = [(kind, style) for kind, refused in rules._REFUSED.items() for style in refused]
    assert [style for _, style in styles if f"`{style}`" not in page] == []
    styles += [("fix", style) for style in rules._MAY_COME_FIRST]
    assert [(kind, style) for kind, style in styles if not lammps.has_style(kind, style)] == []


@pytest.mark.parametrize(
    ("elements", "message"),
    [("Ar", "must be a list"), ({1: "Ar"}, "must be a list"), ([], "is empty"), (["Ar", "KR"], "'KR' is not the")],
)
def test_bad_elements(elements, message, new_lammps, pairs):
    with pytest.raises(InputError, match=message):
        attach_lammps(new_lammps(), pairs, elements)


def test_bad_arguments(new_lammps, attached, pairs):
    with pytest.raises(InputError, match=r"must be a lammps\.lammps, but is a GPCalculator"):
        attach_lammps(pairs, new_lammps(), ELEMENTS)
    with pytest.raises(InputError, match="must be a GPCalculator, but is a str"):
        attach_lammps(new_lammps(), "sevennet-0", ELEMENTS)
    attached.close()
    with pytest.raises(InputError, match="has been closed"):
        attached.command("run 0")


def test_warnings_of_swapped_elements_and_of_energies_without_the_model(new_lammps, pairs):
    lammps = new_lammps()
    attach_lammps(lammps, pairs, ["Kr", "Ar"])
    with pytest.warns(GPCalcWarning, match=r"atom type \d has the mass .* order of the types"):
        energy(lammps, crystal())
    with pytest.warns(GPCalcWarning, match="epair does not include the model's energy"):
        lammps.command("variable e equal epair/atoms")


def test_the_model_has_a_pair_style_of_its_name(attached, expected):
    assert energy(attached, crystal() + "pair_style gpcalc\npair_coeff * * Ar Kr") == expected
    with pytest.raises(InputError, match="pair_coeff has the elements Kr Ar, but gpcalc has Ar Kr"):
        attached.command("pair_coeff * * Kr Ar")


@pytest.mark.parametrize(
    "text",
    [
        crystal() + PAIR_STYLE.replace("0.0104", "7"),
        re.sub("mass .*", "", crystal().replace("velocity", "#")) + "pair_style eam/alloy\npair_coeff * * x.eam Ar Kr",
        "units metal\npair_style lj/cut 3\nread_data other.data",
        "read_restart other.restart",
    ],
    ids=["coefficients", "masses from the potential", "data file", "restart file"],
)
def test_the_model_replaces_a_pair_style_on_request(text, new_lammps, pairs, expected):
    other = PAIR_STYLE.replace("0.0104", "7")
    new_lammps().commands_string(crystal() + other + "write_data other.data\nwrite_restart other.restart")
    lammps = new_lammps()
    Session(lammps, pairs, ELEMENTS, replaces_pair_style=True).take_over()
    with pytest.warns(GPCalcWarning, match="the model takes the place of pair_style (lj/cut|eam)"):
        assert energy(lammps, text) == expected
    assert lammps.numpy.extract_atom("mass")[1:] == pytest.approx([39.948, 83.798])


def test_the_pair_style_of_a_restart_file_is_not_added(attached, new_lammps, expected):
    new_lammps().commands_string(crystal() + PAIR_STYLE + "write_restart other.restart")
    with pytest.raises(InputError, match="pair_style lj/cut is a second potential"):
        energy(attached, "read_restart other.restart")
    assert energy(attached, "pair_style none") == expected


def test_several_mpi_tasks_are_refused(new_lammps, monkeypatch):
    new_lammps()
    maps = Path("/proc/self/maps").read_text() if sys.platform == "linux" else ""
    libraries = re.findall(r"(?m)(/\S+)/lib/libmpi\.so\.12", maps)
    launcher = Path(*libraries[:1], "bin", "mpiexec.gforker")  # it starts tasks on this host, and opens no port
    if not launcher.exists():
        pytest.skip("it needs the package mpich")
    monkeypatch.setenv("UCX_TLS", "self,sm")
    code = "import gpcalc, lammps; gpcalc.attach_lammps(lammps.lammps(), gpcalc.GPCalculator(), ['Ar'])"
    run = subprocess.run([launcher, "-n", "2", sys.executable, "-c", code], capture_output=True, text=True, timeout=200)
    assert run.returncode and "LAMMPS runs on 2 MPI tasks" in run.stderr
