"""Structure files as people save them give the clean file's atoms, or a message that names the cause."""

import bz2
import gzip
import io
import lzma
import os
import re
import subprocess
import sys

import ase.io
import numpy as np
import pytest
from ase import Atoms

from gpcalc import InputError

CRYSTAL = Atoms("Si2O2Cl", cell=[5, 6, 7, 90, 90, 80], pbc=True)
CRYSTAL.set_scaled_positions([(0, 0, 0), (0.5, 0.5, 0.5), (0.25, 0.25, 0.1), (0.75, 0.7, 0.6), (0.1, 0.6, 0.3)])
FILES = {
    "a.xyz": ("xyz", {}),
    "a.extxyz": ("extxyz", {}),
    "POSCAR": ("vasp", {}),
    "a.cif": ("cif", {}),
    "a.pdb": ("proteindatabank", {}),
    "a.gro": ("gromacs", {}),
    "a.in": ("espresso-in", {"pseudopotentials": dict.fromkeys(["Si", "O", "Cl"], "x.upf")}),
    "a.data": ("lammps-data", {"masses": True}),
}
HABITS = {
    "clean": lambda name, text: (name, text.encode()),
    "CRLF": lambda name, text: (name, text.replace("\n", "\r\n").encode()),
    "byte-order mark": lambda name, text: (name, text.encode("utf-8-sig")),
    "UTF-16": lambda name, text: (name, text.encode("utf-16")),
    "blank lines": lambda name, text: (name, f"{text}\n  \n\n".encode()),
    "no-break spaces": lambda name, text: (name, text.replace(" ", "\N{NO-BREAK SPACE}").encode()),
    "no last newline": lambda name, text: (name, text.rstrip().encode()),
    "upper-case symbols": lambda name, text: (name, re.sub("Si|Cl", lambda found: found[0].upper(), text).encode()),
    "other case of name": lambda name, text: (name.swapcase(), text.encode()),
    "at sign": lambda name, text: (f"x@2_{name}", text.encode()),
    "gzip": lambda name, text: (f"{name}.GZ", gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))),
    "bzip2": lambda name, text: (f"{name}.bz2", bz2.compress(text.encode(), 1)),
    "xz": lambda name, text: (f"{name}.xz", lzma.compress(text.encode("utf-16"))),
    "compressed under a plain name": lambda name, text: (name, gzip.compress(text.encode())),
    "plain under a compressed name": lambda name, text: (f"{name}.gz", text.encode()),
    "name of another compression": lambda name, text: (f"{name}.gz", bz2.compress(text.encode(), 1)),
    "CR": lambda name, text: (name, text.replace("\n", "\r").encode()),
    "big-endian UTF-16": lambda name, text: (name, f"\ufeff{text}".encode("utf-16-be")),
    "Latin-1 no-break spaces": lambda name, text: (name, text.replace(" ", "\xa0").encode("latin-1")),
}


def text_of(kind, atoms=CRYSTAL, **options):
    ase.io.write(file := io.BytesIO() if kind == "cif" else io.StringIO(), atoms, format=kind, **options)
    return file.getvalue().decode() if kind == "cif" else file.getvalue()


@pytest.mark.parametrize("habit", HABITS)
@pytest.mark.parametrize("name", FILES)
def test_habits(read, name, habit):
    (atoms,) = read(*HABITS[habit](name, text_of(FILES[name][0], **FILES[name][1])))
    assert str(atoms.symbols) == "Si2O2Cl"
    np.testing.assert_allclose(atoms.positions, CRYSTAL.positions, atol=6e-3 if name == "a.gro" else 1e-3)
    np.testing.assert_allclose(atoms.cell, CRYSTAL.cell[:] * (name != "a.xyz"), atol=1e-3)


def test_a_title_with_accents_in_an_ascii_locale(tmp_path):
    (tmp_path / "POSCAR").write_text("Vuković " + text_of("vasp"), "utf-8")
    (tmp_path / "a.xyz").write_text("1\nVuković\nH 0 0 0\n", "utf-8")
    code = (
        "import argparse, pathlib; from gpcalc.cli.structures import read_frame; "
        "args = dict.fromkeys(['format', 'elements', 'charge', 'spin', 'frame']); "
        "print(read_frame(argparse.Namespace(file=pathlib.Path('POSCAR'), **args)).symbols); "
        "print(ascii(read_frame(argparse.Namespace(file=pathlib.Path('a.xyz'), **args)).info['comment']))"
    )
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=ascii_only)
    assert printed.decode().split() == ["Si2O2Cl", ascii("Vuković")]


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "shift_jis", "gbk"])
@pytest.mark.parametrize(
    ("name", "commented"),
    [
        ("POSCAR", lambda text, words: f"{words} {text}"),
        ("a.cif", lambda text, words: f"# {words}\n{text}"),
        ("a.pdb", lambda text, words: f"REMARK {words}\n{text}"),
        ("a.gro", lambda text, words: f"{words} {text}"),
        ("a.in", lambda text, words: f"! {words}\n{text}"),
        ("a.data", lambda text, words: text.replace("# Si", f"# {words} of Si")),
        ("a.xyz", lambda text, words: text.replace("\n", f"\n{words}", 1)),
    ],
)
def test_a_comment_in_an_old_encoding_leaves_the_atoms_alone(read, name, commented, encoding):
    """In Shift-JIS, ュ ends in the byte that Latin-1 has for a line break."""
    text = text_of(FILES[name][0], **FILES[name][1])
    changed = commented(text, "5 Å… Привет 水、シミュレーション")
    assert changed != text
    assert read(name, changed.encode(encoding, "ignore")) == read(name, text)


def test_lammps_types(read):
    bare, weighed = text_of("lammps-data"), text_of("lammps-data", masses=True)
    dump = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n2\nITEM: BOX BOUNDS pp pp pp\n" + "0 9\n" * 3
    dump += "ITEM: ATOMS id type x y z\n1 3 0 0 0\n2 1 2 0 0\n"
    placeholders = re.sub(r"(?m)^ *(\d)\s+[\d.]+ #.*", r"\1 1.0", weighed)
    for name, text in [("a.lmp", bare), ("data.x", placeholders), ("a.dump", dump), ("a.xyz", "2\n\n3 0 0 0\n1 2 0 0")]:
        with pytest.raises(InputError, match=r"no elements: name .* --elements"):
            read(name, text)
        with pytest.raises(InputError, match="atom type 3, but --elements names 2"):
            read(name, text, elements=["Cl", "O"])
        assert str(read(name, text, elements=["CL", "o", "Si"])[0].symbols) in ("Si2O2Cl", "SiCl")
    named = dump.replace("type", "element").replace("1 3 0", "1 Si 0").replace("2 1 2", "2 O 2")
    assert str(read("a.dump", named)[0].symbols) == "SiO"
    massive = dump.replace("type", "type mass").replace("1 3 0", "1 3 1.0 0").replace("2 1 2", "2 1 4.0 2")
    assert str(read("a.dump", massive, elements=["Cl", "O", "Si"])[0].symbols) == "SiCl"
    assert str(read("a.data", re.sub(r"28\.08\d*", "28.1", weighed))[0].symbols) == "Si2O2Cl"
    with pytest.raises(InputError, match=r"mass 14\.027 of atom type 3 names no one element"):
        read("a.data", re.sub(r"28\.08\d*", "14.027", weighed))


def test_what_ase_would_misread(read):
    frame = "1\nfirst\nCu 0 0 0\n"
    assert [str(a.symbols) for a in read("a.xyz", f"\n{frame}\n{frame.replace('Cu', 'AG')}")] == ["Cu", "Ag"]
    names = [" CA ", "CA  ", "HG11", "1HB "]
    pdb = "".join(f"ATOM      1 {name} ALA A   1       {x}.000   0.000   0.000\n" for x, name in enumerate(names))
    (protein,) = read("a.pdb", f"CRYST1    1.000    1.000    1.000  90.00  90.00  90.00 P 1\n{pdb}")
    assert str(protein.symbols) == "CCaH2" and not protein.pbc.any()

    cif = (
        "data_x\n"
        + "".join(f"_cell_length_{a} 5\n" for a in "abc")
        + "".join(f"_cell_angle_{a} 90\n" for a in ("alpha", "beta", "gamma"))
    )
    cif += "loop_\n_atom_site_label\n" + "".join(f"_atom_site_fract_{a}\n" for a in "xyz") + "_atom_site_occupancy\n"
    cif += "SI1 0 0 0 1\nCA1 .5 .5 .5 1\n"
    with pytest.raises(InputError, match="CA1 may be Ca or C"):
        read("a.cif", cif)
    cif = cif.replace("data_x\n", "data_x\n_chemical_formula_sum 'Ca Si'\n")
    assert str(read("a.cif", cif)[0].symbols) == "SiCa"
    with pytest.raises(InputError, match="partly occupied"):
        read("a.cif", cif.replace(".5 1", ".5 0.5"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xyz", " \n", "it is empty"),
        ("a.xyz", "3\n\nH 0 0 0\n", "line 1 announces 3 atoms, but 1 follow"),
        ("a.xyz", "1\n\nH 0 0 0\nH 1 0 0\n", "line 4 should be a count"),
        ("a.xyz", "1\n\nQq 0 0 0\n", "'Qq' is not an element"),
        ("a.xyz", "1\n\nH 0,5 0 0\n", "0,5"),
        ("a.xyz.gz", gzip.compress(b"1\n\nH 0 0 0\n")[:-9], "ended before"),
        ("notes.txt", "hello\n", "with --format"),
    ],
)
def test_refusals(read, name, content, message):
    with pytest.raises(InputError, match=f"cannot read .*{name}: .*{message}"):
        read(name, content)


def test_one_frame_of_a_binary_file(read, tmp_path):
    ase.io.write(tmp_path / "made.traj", [Atoms(name) for name in ("H", "O", "N")])
    content = (tmp_path / "made.traj").read_bytes()
    assert [str(read("a.traj", content, one=True, frame=frame).symbols) for frame in (None, 0, -2)] == ["N", "H", "O"]
    for frame in (3, -4):
        with pytest.raises(InputError, match=f"no frame {frame}: it holds 3"):
            read("a.traj", content, one=True, frame=frame)
