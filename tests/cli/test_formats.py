"""Files mean what their authors meant. The right structures come from ASE's builders, or are written out."""

import io
import json
import warnings

import ase.io
import gemmi
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk
from ase.spacegroup import crystal

from gpcalc import GPCalcWarning, InputError
from tests.oracles import SHARED, needs

FAILING = SHARED / "failing" / "files"
pytestmark = pytest.mark.filterwarnings("error::gpcalc.GPCalcWarning")


def assert_same_atoms(found, expected):
    """In any order, and up to lattice vectors."""
    np.testing.assert_allclose(found.cell.cellpar(), expected.cell.cellpar(), atol=1e-3)
    steps = found.get_scaled_positions()[:, None] - expected.get_scaled_positions()
    matches = (abs(steps - np.rint(steps)).max(axis=2) < 1e-3) & (found.numbers[:, None] == expected.numbers)
    assert len(found) == len(expected) and (matches.sum(axis=0) == 1).all()


def cif(cell, symmetry, *sites):
    names = [f"length_{axis}" for axis in "abc"] + [f"angle_{name}" for name in ("alpha", "beta", "gamma")]
    lines = ["data_x", *(f"_cell_{name} {value}" for name, value in zip(names, cell, strict=True)), symmetry, "loop_"]
    return "\n".join([*lines, "_atom_site_label", *(f"_atom_site_fract_{axis}" for axis in "xyz"), *sites, ""])


def pdb_atom(name, residue, x, y=0, z=0, place=" ", occupancy=1.0, element="", number=1):
    start = f"HETATM    1 {name:4}{place}{residue:>3} A{number:4}    "
    return f"{start}{x:8.3f}{y:8.3f}{z:8.3f}{occupancy:6.2f}  0.00          {element:>2}\n"


def cryst1(side, group):
    return f"CRYST1{side:9.3f}{side:9.3f}{side:9.3f}  90.00  90.00  90.00 {group}\n"


def gro(*residues, box="1 1 1", width=8):
    names = [(n, residue, name) for n, (residue, *atoms) in enumerate(map(str.split, residues), 1) for name in atoms]
    rows = [
        f"{n:5}{residue:5}{name:>5}{i:5}" + f"{0.1 * i:{width}.{width - 5}f}" * 3
        for i, (n, residue, name) in enumerate(names)
    ]
    return "\n".join(["title", str(len(rows)), *rows, box, ""])


def vasp4(title, *counts):
    rows = [f"{n / 10} 0 0" for n in range(sum(counts))]
    return "\n".join([title, "9", "1 0 0", "0 1 0", "0 0 1", " ".join(map(str, counts)), "Direct", *rows, ""])


CUBIC, MONOCLINIC, NAME = [5.43] * 3 + [90] * 3, [5, 6, 7, 90, 100, 90], "_symmetry_space_group_name_H-M"


def test_the_shared_cases(gpcalc, shared_pool):
    warnings.simplefilter("ignore", GPCalcWarning)
    for case in json.loads(needs(FAILING / "cases.json").read_text()):
        atoms, right = (
            ase.io.read(io.StringIO(gpcalc(f"run {FAILING / case['file']} -o -")), format="extxyz"),
            case["right"],
        )
        assert (atoms.get_chemical_formula(), atoms.pbc.tolist()) == (right["formula"], right["pbc"])
        assert (atoms.cell.volume, atoms.get_potential_energy()) == pytest.approx(
            (right["volume"], right["energy"]), abs=1e-3
        )


@pytest.mark.parametrize(
    ("symmetry", "origin"),
    [
        (f"{NAME} 'F d -3 m :2'", 2),
        (f"{NAME} F d -3 m Z", 2),
        (f"{NAME} 'F 41/d -3 2/m :1'", 1),
        ("_symmetry_space_group_name_Hall '-F 4vw 2vw 3'", 2),
        (f"{NAME} Fd-3m\n_space_group_IT_coordinate_system_code 2", 2),
        ("_space_group_IT_number 227\n_chemical_formula_sum Si\n_cell_formula_units_Z 8", 1),
        (f"{NAME} Fd-3m\n_chemical_formula_sum Si\n_cell_formula_units_Z 8", 2),
    ],
)
def test_a_cifs_origin_choice(read, symmetry, origin):
    x, expected = 0.125 * (origin - 1), bulk("Si", a=5.43, cubic=True)
    expected.positions -= x * 5.43
    assert_same_atoms(*read("a.cif", cif(CUBIC, symmetry, f"Si1 {x} {x} {x}")), expected)


@pytest.mark.parametrize(
    "symmetry",
    [
        f"{NAME} 'P 1 21/n 1'\n_symmetry_Int_Tables_number 14",
        f"{NAME} P2(1)/n",
        "loop_\n_symmetry_equiv_pos_as_xyz\nx, y, z\n'1/2-x,1/2+y,1/2-z'\n-x,-y,-z\n'0.5+X, 0.5-Y, 0.5+Z'",
    ],
)
def test_a_cif_in_another_setting(read, symmetry):
    places = [(0.1, 0.15, 0.2), (0.4, 0.65, 0.3), (0.9, 0.85, 0.8), (0.6, 0.35, 0.7)]
    expected = Atoms("C4", scaled_positions=places, cell=MONOCLINIC, pbc=True)
    assert_same_atoms(*read("a.cif", cif(MONOCLINIC, symmetry, "C1 0.1000(3) 0.15 0.2")), expected)


@pytest.mark.parametrize(
    ("number", "name", "cell", "setting"),
    [
        (62, "P 21/n 21/m 21/a", [7, 8, 9, 90, 90, 90], 1),
        (166, "R -3 m", [9, 9, 12, 90, 90, 120], 1),
        (166, "R -3 m", [9, 9, 9, 70, 70, 70], 2),
        (194, "P6_3/mmc", [9, 9, 12, 90, 90, 120], 1),
        (136, "P 42/m 21/n 2/m", [9, 9, 12, 90, 90, 90], 1),
    ],
)
def test_space_groups_against_ases_tables(read, number, name, cell, setting):
    sites = [(0.11, 0.37, 0.19), (1 / 3, 2 / 3, 0.25)]
    expected = crystal("OZn", sites, spacegroup=number, cellpar=cell, setting=setting)
    text = cif(cell, f"{NAME} '{name}'", "O1 0.11 0.37 0.19", "Zn1 0.3333 0.6667 0.25")
    assert_same_atoms(*read("a.cif", text), expected)


def test_a_cif_of_a_molecule_and_one_that_lists_too_few_operations(read, tmp_path):
    Atoms("OH", [(0, 0, 0), (0.9, 0.2, 0)]).write(tmp_path / "made.cif")
    (molecule,) = read("a.cif", (tmp_path / "made.cif").read_text())
    assert not molecule.pbc.any() and molecule.positions[1].tolist() == [0.9, 0.2, 0]
    with pytest.warns(GPCalcWarning, match="'F m -3 m' would give more"):
        read("a.cif", cif(CUBIC, f"{NAME} 'F m -3 m'\n_symmetry_equiv_pos_as_xyz x,y,z", "Cu1 0 0 0"))


def test_a_pdbs_space_group(read):
    salt = bulk("NaCl", "rocksalt", 5.64, cubic=True)
    sites = pdb_atom("NA", "SLT", 0, element="NA") + pdb_atom("CL", "SLT", 2.82, 2.82, 2.82, element="CL")
    assert_same_atoms(*read("a.pdb", cryst1(5.64, "F m -3 m") + sites), salt)
    assert_same_atoms(*read("a.pdb", f"CRYST1 5.64 5.64 5.64 90 90 90 F m -3 m   4\n{sites}"), salt)
    already_whole = "".join(pdb_atom(atom.symbol, "SLT", *atom.position, element=atom.symbol) for atom in salt)
    assert_same_atoms(*read("a.pdb", cryst1(5.64, "F m -3 m") + already_whole), salt)


def test_mmcif_and_copies_by_mtrix(read):
    text = cryst1(20, "P -1") + pdb_atom(" O", "HOH", 1, 2, 3, element="O")
    structure = gemmi.read_pdb_string(text)
    structure.setup_entities()
    expected = Atoms("O2", [(1, 2, 3), (-1, -2, -3)], cell=[20] * 3, pbc=True)
    assert_same_atoms(*read("a.cif", structure.make_mmcif_document().as_string()), expected)
    rows = [(1, 0, 0, 5), (0, 1, 0, 0), (0, 0, 1, 0)]
    shift = "".join(
        f"MTRIX{n}   2{a:10.6f}{b:10.6f}{c:10.6f}     {t:10.5f}\n" for n, (a, b, c, t) in enumerate(rows, 1)
    )
    expected += Atoms("O2", [(6, 2, 3), (-6, -2, -3)])
    assert_same_atoms(*read("a.pdb", shift + text), expected)


def test_a_pdbs_alternate_locations_frames_and_ions(read):
    rows = [pdb_atom(" N", "SER", 5), pdb_atom(" OG", "SER", 1, place="A", occupancy=0.3)]
    with pytest.warns(GPCalcWarning, match="alternate locations"):
        (atoms,) = read("a.pdb", "".join(rows) + pdb_atom(" OG", "SER", 2, place="B", occupancy=0.7))
    assert str(atoms.symbols) == "NO" and atoms.positions[:, 0].tolist() == [5, 2]
    frame = pdb_atom(" NA", "NA", 0) + pdb_atom(" CL", "CL", 3, number=2) + pdb_atom(" NE2", "HIS", 6, number=3)
    frames = read("a.pdb", f"{cryst1(9, 'P 1')}MODEL 1\n{frame}ENDMDL\n{frame}ENDMDL\n{cryst1(8, 'P 1')}{frame}END\n")
    assert [(str(atoms.symbols), round(atoms.cell.volume)) for atoms in frames] == [("NaClN", n**3) for n in (9, 9, 8)]


def test_gro(read):
    residues = "SOL OW HW1 HW2", "NA NA", "CL CL", "ZN ZN", "CA CA", "SOD SOD", "ALA CA HB1 CD NE", "LIG C1 CL2 BR Na"
    first, second = read("a.gro", gro(*residues) + gro(*residues, box="1 2 3 0 0 0.4 0 0.5 0.6", width=10))
    assert str(first.symbols) == str(second.symbols) == "OH2NaClZnCaNaCHCNCClBrNa"
    np.testing.assert_allclose([first.positions[:, 2], second.positions[:, 2]], [np.arange(16)] * 2)
    np.testing.assert_allclose(second.cell, [(10, 0, 0), (4, 20, 0), (5, 6, 30)])
    assert str(read("a.gro", gro("HSD CA ND1", "NALA CA HA", "LYSH CE"))[0].symbols) == "CNCHC"
    assert str(read("a.gro", gro("LIG CA1 CA2 O"), elements=["ca=C"])[0].symbols) == "C2O"
    with pytest.warns(GPCalcWarning, match="1 virtual sites"):
        assert str(read("a.gro", gro("SOL OW HW1 HW2 MW"))[0].symbols) == "OH2"
    moving = gro("AR AR").replace("0.000\n", "0.000  0.5000  0.0000  0.0000\n")
    assert read("a.gro", moving)[0].get_velocities()[0, 0] * units.fs == pytest.approx(0.005)


@pytest.mark.parametrize(
    ("title", "counts", "symbols"),
    [("BCC Fe", [2], "Fe2"), ("rutile TiO2", [2, 4], "Ti2O4"), ("Ga As", [1, 1], "GaAs"), ("fcc_Cu bulk", [1], "Cu")],
)
def test_an_old_poscars_title(read, title, counts, symbols):
    with pytest.warns(GPCalcWarning, match="taken from its title"):
        assert str(read("POSCAR", vasp4(title, *counts))[0].symbols) == symbols


def test_an_old_poscars_other_sources_and_fixed_atoms(read, tmp_path):
    assert str(read("POSCAR", vasp4("B2", 1, 1), elements=["Ni", "Al"])[0].symbols) == "NiAl"
    (tmp_path / "POTCAR").write_text("  TITEL  = PAW_PBE Fe_pv 02Aug2007\n")
    text = vasp4("run 7", 2).replace("Direct", "selective\nDirect").replace("0.0 0 0", "0 0 0 f .FALSE. F")
    (atoms,) = read("POSCAR", text.replace("0.1 0 0", "0.1 0 0 t t t"))
    assert str(atoms.symbols) == "Fe2" and atoms.constraints[0].index.tolist() == [0]
    with pytest.raises(InputError, match="POTCAR disagree"):
        read("POSCAR", vasp4("Cu", 2))


def test_extxyz_keys_in_any_case(read):
    comment = 'note="lattice=3" LATTICE="4 0 0 0 5 0 0 0 6" PBC="T T F" properties=Species:s:1:Pos:r:3 Charge=1'
    (atoms,) = read("a.xyz", f"1\n{comment}\nSI 1 2 3\n")
    assert atoms == Atoms("Si", [(1, 2, 3)], cell=[4, 5, 6], pbc=[True, True, False])
    assert atoms.info == {"note": "lattice=3", "charge": 1}
    with pytest.warns(GPCalcWarning, match="only Lattice="):
        read("a.xyz", "1\ncell 4.0 4.0 4.0\nSi 0 0 0\n")


def lammps(*rows, more=""):
    box = "".join(f"0 9 {axis}lo {axis}hi\n" for axis in "xyz")
    return (
        f"Atoms of salt\n\n2 atoms\n2 atom types\n{box}\nMasses\n\n1 22.99\n2 35.45\n\nAtoms\n\n"
        + "\n".join(rows)
        + f"\n{more}"
    )


@pytest.mark.parametrize(
    "rows",
    [
        ("1 2 1 2 3", "2 1 4 2 3"),
        ("1 2 -1.0 1 2 3", "2 1 1.0 4 2 3"),
        ("1 2 0 1 2 3 0 0 0", "2 1 0 4 2 3 0 0 0"),
        ("1 7 2 1 2 3", "2 8 1 4 2 3"),
        ("1 1 2 -1 1 2 3", "2 1 1 1 4 2 3"),
    ],
)
def test_lammps_data_with_no_style(read, rows):
    (atoms,) = read("data.salt", lammps(*rows))
    assert str(atoms.symbols) == "ClNa" and atoms.positions.tolist() == [[1, 2, 3], [4, 2, 3]]


def espresso(system, cards=""):
    species = "ATOMIC_SPECIES\nSi 28 Si.upf\nATOMIC_POSITIONS crystal\nSi 0 0 0\nSi 0.25 0.25 0.25\n"
    return f"&CONTROL\n/\n&SYSTEM\n nat=2, ntyp=1, {system}\n/\n{species}{cards}"


@pytest.mark.parametrize(
    ("system", "cards", "cell"),
    [
        ("ibrav=0", "CELL_PARAMETERS angstrom\n3 0 0\n0 4 0\n0 0 5\n", [3, 4, 5, 90, 90, 90]),
        (f"ibrav = 2, celldm(1) = {5.43 / units.Bohr}", "", bulk("Si", a=5.43).cell.cellpar()),
        ("ibrav=4, A=3, C=5", "", [3, 3, 5, 90, 90, 120]),
        ("ibrav=5, A=3, cosAB=0.5", "", [3, 3, 3, 60, 60, 60]),
        ("ibrav=-12, A=3, B=4, C=5, cosAC=-0.5", "", [3, 4, 5, 90, 120, 90]),
        (
            "ibrav=14, A=3, B=4, C=5, cosBC=0.1, cosAC=0.2, cosAB=0.3",
            "",
            [3, 4, 5, *np.degrees(np.arccos([0.1, 0.2, 0.3]))],
        ),
    ],
)
def test_quantum_espresso_input(read, system, cards, cell):
    expected = Atoms("Si2", scaled_positions=[(0, 0, 0), (0.25, 0.25, 0.25)], cell=cell, pbc=True)
    assert_same_atoms(*read("si.scf.in", espresso(system, cards)), expected)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.cif", cif(CUBIC, f"{NAME} 'F d -3 m'", "Si1 0 0 0"), r"origin choice .*'F d -3 m:1' \(8 atoms\)"),
        ("a.cif", cif(MONOCLINIC, "_space_group_IT_number 14", "C1 .1 .15 .2"), "setting open.*P 1 21/n 1"),
        ("a.cif", cif(MONOCLINIC, f"{NAME} Fm-3m", "C1 0 0 0"), "cell does not have the symmetry"),
        ("a.cif", cif(CUBIC, f"{NAME} Q17", "C1 0 0 0"), "'Q17' is unknown"),
        ("a.cif", cif(CUBIC, f"{NAME} Fm-3m", "Na1 0 0 0", "K1 .5 .5 0"), "0.00 Å apart"),
        ("a.cif", cif(CUBIC, "", "C1 0,5 0 0"), "'0,5' for a number"),
        ("a.pdb", cryst1(5.43, "F d -3 m") + pdb_atom("SI", "X", 0), "origin choice"),
        ("a.pdb", cryst1(9, "P -1") + pdb_atom(" C", "X", 1) + pdb_atom(" O", "X", -1.3), "write P 1"),
        ("a.pdb", "ATOM 1 C ALA A 1 11.104 6.134 -6.504 1.00 0.00 C\n", "fixed columns"),
        ("a.pdb", pdb_atom(" C", "X", 1) + " " + pdb_atom(" O", "X", 2), "must begin with its record's name"),
        ("a.txt", "ITEM: TIMESTEP \n0\nITEM: BOX BOUNDS pp p? pp\n", "which directions are periodic"),
        ("a.gro", gro("LIG CA O"), "CA .* either of two elements.*--elements CA=C"),
        ("a.gro", gro("CO2 CO O1 O2"), "CO .* either of two elements"),
        ("a.pdb", pdb_atom("  NA", "LIG", 0) + pdb_atom("   O", "LIG", 2), "NA .* either of two elements"),
        ("a.gro", gro("DPPC GL1 X2"), "'GL1' names no element"),
        ("a.gro", "t\n1\n1SOL OW 1 0.1 0.22 0.333\n1 1 1\n", "fixed columns"),
        ("POSCAR", vasp4("B2 NiAl", 1, 1), "no line of elements.*--elements"),
        ("POSCAR", vasp4("TiO2", 4, 2), "no line of elements"),
        ("a.xyz", "1\nProperties=species:S:1:xyz:R:3\nH 0 0 1\n", "no column pos"),
        ("a.data", lammps("1 1 2 1 2 3", "2 2 1 4 2 3"), "both charge and molecular: name it"),
        ("a.data", lammps("1 1 2 1 1 2 3", "2 2 1 1 4 2 3").replace("Atoms\n", "Atoms # sphere\n"), "style is sphere"),
        ("a.in", espresso("A=3"), "has no ibrav"),
        ("a.in", espresso("ibrav=-13, A=3"), "ibrav=-13 is not supported"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_ambiguous_is_refused(read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


def test_one_line_says_what_was_read(read, capsys):
    ase.io.write(text := io.StringIO(), [Atoms("H"), bulk("Cu", a=3.6, cubic=True), Atoms("O")], format="extxyz")
    read("a.xyz", text.getvalue(), one=True, frame=1)
    facts = "frame 1 of 3 (counted from 0): Cu4, 4 atoms, cell 3.6 x 3.6 x 3.6 Å at 90°, 90°, 90°, 9.047 g/cm³\n"
    assert capsys.readouterr().err.partition("a.xyz, ")[2] == facts
    read("a.xyz", text.getvalue(), one=True)
    assert capsys.readouterr().err.endswith("frame 2 of 3 (counted from 0): O, 1 atom, no cell\n")


@pytest.mark.parametrize("kind", ["data", "dump"])
def test_lammps_files_that_state_their_units(read, kind):
    def text(style):
        if kind == "data":
            title = f"LAMMPS data file via write_data, version 29 Aug 2024, timestep = 0, units = {style}\n"
            return title + lammps("1 1 1 2 3", "2 2 4 2 3").partition("\n")[2]
        box = "ITEM: BOX BOUNDS pp pp pp\n" + "0 9\n" * 3
        atoms = "ITEM: ATOMS id element x y z\n1 Na 1 2 3\n2 Cl 4 2 3\n"
        return f"ITEM: UNITS\n{style}\nITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\n{box}{atoms}"

    for style in ("metal", "real"):
        assert read(f"a.{kind}", text(style))[0].get_distance(0, 1) == 3
    for style in ("lj", "nano", "electron", "si"):
        with pytest.raises(InputError, match=f"in {style} units, whose lengths are not Å"):
            read(f"a.{kind}", text(style))
