"""The benchmarks that need no other package run, at toy size. Their figures are not judged here."""

import pytest

from tests.backends.gpu.steps import path_of
from tests.helpers import numbers_in, output_of, start_python
from tests.oracles import unpack
from tests.students.seeded import write_student


def run(name, *arguments):
    code = f"import sys; from benchmarks import {name}; sys.argv[1:] = {list(map(str, arguments))}; {name}.main()"
    return output_of(start_python(code))


@pytest.mark.slow
def test_derivatives():
    output = run("derivatives", path_of("mace"), "--size", 2, "--rounds", 1)
    assert len(numbers_in(output, r"(?:product|flux): (\S+)×")) == 6


@pytest.mark.slow
def test_training():
    (milliseconds,) = numbers_in(run("training", "--cells", 4, "--rounds", 1), r"gpcalc: (\S+) ms")
    assert milliseconds > 0


@pytest.mark.slow
def test_students(tmp_path):
    path = write_student(tmp_path / "student.safetensors", size=0.3, timestep_fs=0.25, safe_inner_steps=2)
    output = run("students", "water", path, "--scale", 0.001, "--parts", "speed", "drift", "hot")
    assert len(numbers_in(output, r"(\S+)(?:×| meV| at \d\.\d+ Å|% in height)")) == 7


@pytest.mark.slow
def test_batches():
    output = run("batches", "--cells", 10, "--relaxed", 3, "--repeats", 2, "--rounds", 1)
    assert len(numbers_in(output, r"(\S+)× \(rounds")) == 7


@pytest.mark.slow
def test_nequip(tmp_path):
    output = run("nequip", unpack("nequip", tmp_path) / "oam-s.nequip.zip", "--size", 1, "--cores", 1, "--rounds", 1)
    (microseconds,) = numbers_in(output.replace(",", ""), r"gpcalc: (\S+) µs")
    assert microseconds > 0


@pytest.mark.slow
def test_mace_mh(mace_models):
    output = run("mace_mh", mace_models / "mh-1.model", "--head", "omol", "--toy")
    assert len(numbers_in(output.replace(",", ""), r"(\S+) (?:µs|kB)")) == 4


@pytest.mark.slow
def test_coupling(needs_lammps):
    output = run("coupling", "--size", 2, "--steps", 2, "--rounds", 1, "--beads", 2, "--bead-sizes", 2)
    assert len(numbers_in(output, r"(\S+)× \(rounds")) == 2


@pytest.mark.slow
def test_gpu():
    models = [f"--mace-model={path_of('mace')}", "--uma-model=absent.pt", "--mh-model=", "--nequip-model="]
    output = run("gpu", "--toy", *models, "--nequix-model=")
    assert "absent.pt is not measured" in output
    assert len(numbers_in(output.replace(",", ""), r"(\S+) µs per atom")) == 16
