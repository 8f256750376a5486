"""`run` and `relax` on many structures: several files, the table, and going on after a kill."""

import csv
import json
import signal
import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, molecule

from benchmarks.structures import small_crystals
from gpcalc import relax
from gpcalc.cli import batch
from gpcalc.cli.table import as_text
from gpcalc.runtime.files import alone
from tests.backends.gpu.steps import path_of
from tests.helpers import wait_until


def rows_of(name):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_relax_takes_every_frame_of_several_files_and_writes_a_table(gpcalc, refusal, shared_pool):
    silicon = bulk("Si", a=5.3)
    silicon.info |= {"name": "=cmd|' /C calc'!A0", "steps": 99, "source": "a book"}
    ase.io.write("a.xyz", [silicon, Atoms("Am"), molecule("H2O")])
    bulk("NaCl", "rocksalt", a=5.5).write("+1.cif")
    Path("broken.cif").write_text("data_nothing\n")
    message = refusal("relax a.xyz broken.cif +1.cif --all --cell --fmax 0.005 -o out.xyz --table out.csv")
    assert "frame 1 of a.xyz: sevennet-0 does not know the element Am" in message and "1 more failed" in message

    frames = ase.io.read("out.xyz", ":")
    (expected,) = relax(shared_pool, [silicon], cell=True, fmax=0.005)
    assert frames[0].get_potential_energy() == pytest.approx(expected.get_potential_energy(), abs=1e-9)
    assert [frame.info["source"] for frame in frames] == ["a.xyz"] * 3 + ["+1.cif"]
    assert (frames[0].info["input_steps"], frames[0].info["input_source"]) == (99, "a book")

    first, failed, water, salt, unreadable = rows_of("out.csv")
    assert float(first.pop("largest_force_eV_A")) < 0.005
    assert float(first.pop("energy_per_atom_eV")) == pytest.approx(expected.get_potential_energy() / 2)
    assert float(first.pop("volume_A3")) == pytest.approx(expected.get_volume())
    assert first == {
        "source": "a.xyz",
        "frame": "0",
        "name": "'=cmd|' /C calc'!A0",
        "formula": "Si2",
        "steps": str(expected.info["steps"]),
        "converged": "True",
        "space_group": "Fd-3m (227)",
        "error": "",
    }
    assert "element Am" in failed["error"] and failed["energy_per_atom_eV"] == failed["converged"] == ""
    assert (water["frame"], water["volume_A3"], water["space_group"]) == ("2", "", "")
    assert (salt["source"], salt["formula"], salt["space_group"]) == ("'+1.cif", "NaCl", "Fm-3m (225)")
    assert unreadable["source"] == "broken.cif" and "cannot read broken.cif" in unreadable["error"]
    assert {path.name for path in Path().iterdir()} == {"a.xyz", "broken.cif", "+1.cif", "out.xyz", "out.csv"}


def test_without_all_each_file_gives_one_frame(gpcalc, refusal, shared_pool):
    ase.io.write("a.xyz", [bulk("Cu"), bulk("Si", a=5.3)])
    ase.io.write("b.xyz", [bulk("Ag"), bulk("Au")])
    assert "Converged: 2 of 2" in gpcalc("relax a.xyz b.xyz -o last.xyz")
    assert "2 not converged after 0 steps" in refusal(
        "relax a.xyz b.xyz --frame 0 --cell --steps 0 --fmax 1e-5 -o 0.db"
    )
    assert [str(atoms.symbols) for atoms in ase.io.read("last.xyz", ":")] == ["Si2", "Au"]
    assert [str(atoms.symbols) for atoms in ase.io.read("0.db", ":")] == ["Cu", "Ag"]


def test_one_structure_keeps_its_symmetry_and_gets_a_row_too(gpcalc, shared_pool):
    atoms = bulk("Si", "bcc", a=3.2, cubic=True).repeat((2, 1, 1))
    atoms.rattle(0.001, seed=1)
    atoms.write("in.xyz")
    gpcalc("relax in.xyz --cell --symmetry --fmax 1e-5 -o out.xyz --table out.csv")
    (row,) = rows_of("out.csv")
    (expected,) = relax(shared_pool, [atoms], cell=True, symmetry=True, fmax=1e-5)
    assert (row["space_group"], row["converged"]) == ("Im-3m (229)", "True") and "constraint" not in gpcalc.said
    assert abs(ase.io.read("out.xyz").positions - expected.positions).max() < 1e-4


@pytest.mark.parametrize("name", ["out.traj", "out.db", "out.json", "out.xyz.gz"])
def test_every_output_holds_a_failed_frame(refusal, shared_pool, name):
    ase.io.write("in.traj", [Atoms("Cu", [(np.nan, 0, 0)]), bulk("Cu")])
    assert f"are in {name}" in refusal(f"run in.traj -o {name}")
    assert [atoms.calc is None for atoms in ase.io.read(name, ":")] == [True, False]


@pytest.mark.parametrize(
    "text",
    [
        *("=1+1", "+A1", "-2", "@SUM(A1)", " =1", "\t1", "\r=1", "'quoted", "＝1", "#N/A", "TRUE", "false"),
        *(
            "007",
            "1e5",
            "1-2",
            "3/4",
            "12:30",
            "5 pm",
            "5%",
            "(12)",
            "1,5",
            "MARCH1",
            "SEPT2",
            "2 Jan",
            "2027-01-01T10:00",
        ),
    ],
)
def test_what_a_spreadsheet_would_run_or_convert_is_marked_as_text(text):
    assert as_text(text) == "'" + text


@pytest.mark.parametrize(
    "text", ["", "mp-149", "1.cif", "../in/a.xyz", "Fe2O3", "P-1 (2)", "Pm (6)", "May", "α-quartz", "a=b"]
)
def test_other_text_is_left_alone(text):
    assert as_text(text) == text


def test_a_name_that_looks_like_a_number_reaches_the_table_as_it_was_written(gpcalc, shared_pool):
    comments = ["name=007", 'note="name=1e3" label="1e5"', "name=F", "0042", 'name = "1, 2"', "label=3"]
    Path("in.xyz").write_text("".join(f"1\n{comment}\nCu 0 0 0\n" for comment in comments))
    gpcalc("run in.xyz -o out.traj --table out.csv")
    assert [row["name"] for row in rows_of("out.csv")] == ["'007", "'1e5", "F", "'0042", "'1, 2", "'3"]
    frames = ase.io.read("out.traj", ":")
    assert (frames[0].info["name"], frames[1].info["note"], frames[5].info["label"]) == ("007", "name=1e3", 3)


@pytest.fixture
def interrupted(gpcalc, shared_pool, monkeypatch):
    """`interrupted(line)` gets Ctrl-C after three frames."""
    ase.io.write("in.xyz", small_crystals(6))

    def run(line):
        note = batch.Batch._take_note

        def interrupting(work, *arguments):
            note(work, *arguments)
            if work.written == 3:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            patch.setattr(batch.Batch, "_take_note", interrupting)
            gpcalc(line)

    return run


@pytest.mark.parametrize("command", ["run", "relax --all --cell"])
def test_the_same_command_goes_on(gpcalc, interrupted, shared_pool, command):
    gpcalc(f"{command} in.xyz -o whole.xyz --table whole.csv")
    interrupted(f"{command} in.xyz -o out.xyz --table out.csv")
    assert len(ase.io.read("unfinished-out.xyz", ":")) == 3 and not Path("out.xyz").exists()
    with open("out.xyz.journal", "a") as journal:
        journal.write('{"input": "cut off by a ki')

    before = shared_pool.report().steps
    gpcalc(f"{command} in.xyz -o out.xyz --table out.csv")
    rest = ase.io.read("whole.xyz", "3:")
    assert shared_pool.report().steps - before == sum(atoms.info.get("steps", 0) + 1 for atoms in rest)
    assert "Going on after the 3 frames" in gpcalc.said
    for ending in "xyz", "csv":
        assert Path(f"out.{ending}").read_bytes() == Path(f"whole.{ending}").read_bytes()
    assert not list(Path().glob("*journal")) + list(Path().glob("unfinished*")) + list(Path().glob(".*"))


def test_a_journal_is_used_only_as_far_as_it_fits(gpcalc, refusal, interrupted):
    interrupted("relax in.xyz --all -o out.xyz")
    kept = Path("out.xyz.journal").read_bytes()
    assert json.loads(kept.splitlines()[0]).items() >= {"format": "gpcalc journal", "version": 1}.items()
    assert "differs in its fmax" in refusal("relax in.xyz --all -o out.xyz --fmax 0.1 --resume")
    frames = ase.io.read("in.xyz", ":")
    frames[1].positions[0] += 0.1
    ase.io.write("in.xyz", frames)
    assert "frames differ after the first 1" in refusal("relax in.xyz --all -o out.xyz --resume")
    assert Path("out.xyz.journal").read_bytes() == kept

    gpcalc("relax in.xyz --all -o out.xyz")
    assert "computed again" in gpcalc.said and "after the 1 frames" in gpcalc.said
    gpcalc("relax in.xyz --all -o afresh.xyz")
    assert Path("out.xyz").read_text() == Path("afresh.xyz").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [("my notes\n", "is not a journal"), ('{"format": "gpcalc journal", "version": 2}\n', "upgrade")],
)
def test_a_journal_that_is_not_understood_is_left_alone(refusal, shared_pool, text, message):
    bulk("Si").write("in.xyz")
    Path("out.xyz.journal").write_text(text)
    assert message in refusal("run in.xyz -o out.xyz") and Path("out.xyz.journal").read_text() == text


@pytest.mark.slow
def test_after_a_real_kill(gpcalc):
    ase.io.write("in.xyz", small_crystals(700))
    line = "relax in.xyz --all --cell --workers 1 --threads 1 -o"
    journal = Path("out.xyz.journal")
    with subprocess.Popen([sys.executable, "-m", "gpcalc", *line.split(), "out.xyz"]) as process:
        wait_until(lambda: journal.exists() and journal.read_bytes().count(b"\n") > 1, seconds=300)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    gpcalc(f"{line} out.xyz --resume")
    assert "Going on after" in gpcalc.said
    gpcalc(f"{line} whole.xyz")
    assert Path("out.xyz").read_text() == Path("whole.xyz").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run in.xyz absent.xyz -o out.xyz", "absent.xyz: No such file"),
        ("run in.xyz -o out.xyz --table out.xlsx", "must end in .csv"),
        ("relax in.xyz -o out.xyz --table there.csv", "there.csv exists"),
        ("run in.xyz -o busy.xyz", "another process is writing busy.xyz"),
        ("relax in.xyz --all -o out.cif", "cannot hold results"),
        ("relax in.xyz --all --frame 0 -o out.xyz", "--frame cannot choose"),
        ("relax in.xyz --all --optimizer fire -o out.xyz", "only one structure"),
        ("relax in.xyz --resume -o out.xyz", "--resume needs --all"),
        ("run in.xyz -o out.xyz -m 7net-0 -m 7net-0 --head a --head b --head c", "3 heads for 2 model"),
        ("md in.xyz -o run --steps 1 --ensemble nve --stop-above 1", "need a committee"),
        ("md in.xyz -o run --steps 1 --ensemble nve --save-above 1", "need each other"),
    ],
)
def test_refusals(refusal, line, message):
    bulk("Si").write("in.xyz")
    Path("there.csv").touch()
    with alone(Path("busy.xyz"), "writing"):
        assert message in refusal(line)
    assert {path.name for path in Path().iterdir()} == {"in.xyz", "there.csv"}


@pytest.mark.slow
def test_a_committee_on_the_command_line(gpcalc, refusal, pooled):
    atoms = molecule("H2O", cell=[6, 6, 6], pbc=True)
    atoms.write("in.xyz")
    paths = [path_of("mace"), path_of("sevennet")]
    models = f"--model {paths[0]} --model {paths[1]} --head - --head - --workers 1 --dtype float64"
    first, second = (pooled(path, workers=1, dtype="float64").get_forces(atoms) for path in paths)
    deviations = np.linalg.norm(first - second, axis=1) / 2

    gpcalc(f"run in.xyz -o out.xyz --table out.csv {models}")
    assert ase.io.read("out.xyz").arrays["force_deviation"] == pytest.approx(deviations, abs=1e-5)
    assert float(rows_of("out.csv")[0]["largest_force_deviation_eV_A"]) == pytest.approx(deviations.max(), abs=1e-5)

    line = "--ensemble nve --timestep 0.1 --log-interval 1"
    gpcalc(f"md in.xyz -o run --steps 2 {line} --uncertain-frames unsure.xyz --save-above 1e-4 {models}")
    assert "at step 2, the committee's forces" in refusal("md -o run --resume --steps 4 --stop-above 1e-4 --workers 1")
    gpcalc("md -o run --resume --steps 4 --stop-above 1e4 --workers 1")
    logged = [float(row["force_deviation_max_eV_A"]) for row in rows_of("run/log.csv")]
    assert logged[0] == pytest.approx(deviations.max()) and len(logged) == 5
    assert [float(row["force_deviation_max_eV_A"]) for row in rows_of("run/force_deviations.csv")] == logged
    assert [frame.info["step"] for frame in ase.io.read("unsure.xyz", ":")] == [0, 2]  # and where it stopped

    gpcalc(f"md run -o next --steps 0 {line} --workers 1")
    assert float(rows_of("next/log.csv")[0]["force_deviation_max_eV_A"]) == pytest.approx(logged[-1])
    gpcalc("plot run")
