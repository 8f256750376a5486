"""Installed outside the checkout, in a clean environment with no extras, and with the lowest ASE and NumPy."""

import os
import shutil
import subprocess
import tomllib
import venv

import pytest

from tests.helpers import CHECKOUT
from tests.oracles import SHARED

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]


def test_from_a_wheel_and_from_a_git_url(tmp_path):
    def run(*words, cwd=tmp_path):
        done = subprocess.run(words, cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    source, programs = tmp_path / "source", tmp_path / "clean" / "bin"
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
    assert "steps 101," in run(programs / "python", shutil.copy(source / "examples" / "water.py", tmp_path))

    run(programs / "pip", "uninstall", "-y", "gpcalc")
    run(*install, f"git+{source.as_uri()}")
    facts = run(programs / "gpcalc", "doctor")
    assert "passed: forces on 2 ranks" in facts and facts.count("not installed") == 3

    # These lean most on ASE's insides. Without its copy of the package, they import the installed one.
    shutil.rmtree(source / "gpcalc")
    (source.parent / SHARED.name).symlink_to(SHARED)  # they look for it beside their checkout
    run(*install, "hypothesis", "pytest", "pytest-timeout")
    files = (
        "test_runs.py",
        "test_run_safety.py",
        "cli/test_structures.py",
        "cli/test_formats.py",
        "cli/test_outputs.py",
        "cli/test_md.py",
        "test_pictures.py",
    )
    run(programs / "pytest", "-q", *(f"tests/{name}" for name in files), cwd=source)
