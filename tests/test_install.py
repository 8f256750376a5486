"""Installed outside the checkout, in a clean environment with no extras, and with the lowest ASE and NumPy."""

import os
import re
import shutil
import subprocess
import tomllib
import venv

import numpy as np
import pytest

from tests.helpers import CHECKOUT, column_of_report
from tests.oracles import SHARED, makers_value

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# The tests that lean most on ASE's insides, which run again with its lowest release.
LEANING_ON_ASE = [
    "runs",
    "dynamics/test_interface.py",
    "cli/test_formats.py",
    "cli/test_md.py",
    "cli/test_outputs.py",
    "cli/test_structures.py",
    "test_plot.py",
]


def assert_is_water_at_room_temperature(output):
    """examples/water.py prints ASE's log of time, total, potential and kinetic energy, and temperature."""
    log = np.loadtxt(re.findall(r"(?m)^0\.\d+ .*", output))
    assert log[:, 0] == pytest.approx(np.linspace(0, 0.05, 11))
    assert log[0, 2] / 1000 == pytest.approx(makers_value("turned water, eV per molecule"), abs=0.1)
    assert log[-1, 2] < log[0, 2]
    assert log[-1, 4] == pytest.approx(300, abs=50)
    assert "steps 101," in output and sum(column_of_report(output, "owned")) == 3000


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*words, cwd=tmp_path):
        done = subprocess.run(words, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    source = tmp_path / "source"
    programs = tmp_path / "clean" / "bin"
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shutil.copytree(CHECKOUT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build"))
    identity = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
        run("git", *words, cwd=source)
    venv.create(programs.parent, with_pip=True)
    install = programs / "pip", "install", "--no-compile"
    declared = tomllib.loads((source / "pyproject.toml").read_text())["project"]["dependencies"]
    lowest = [need.replace(">=", "==") for need in declared if need.startswith(("ase>", "numpy>"))]
    assert len(lowest) == 2

    run(*install, "torch==2.13.0")
    run(programs / "pip", "wheel", "--no-deps", source)
    run(*install, *tmp_path.glob("gpcalc-*.whl"), *lowest)
    assert list(programs.parent.glob("lib/*/site-packages/gpcalc/py.typed"))
    example = shutil.copy(source / "examples" / "water.py", tmp_path)
    assert_is_water_at_room_temperature(run(programs / "python", example))

    run(programs / "pip", "uninstall", "-y", "gpcalc")
    run(*install, f"git+{source.as_uri()}")
    facts = run(programs / "gpcalc", "doctor")
    assert "passed: forces on 2 ranks" in facts and facts.count("not installed") == 3

    # Without the copy's own package, its tests import the installed one.
    shutil.rmtree(source / "gpcalc")
    (source.parent / SHARED.name).symlink_to(SHARED)  # they look for it beside their checkout
    run(*install, "hypothesis", "pytest", "pytest-timeout")
    run(programs / "pytest", "-q", *(f"tests/{name}" for name in LEANING_ON_ASE), cwd=source)
