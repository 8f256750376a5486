"""Get a wheel through pip, which knows the user's package index, proxy and certificates.

Nothing is installed, and no code from the package runs.
"""

import contextlib
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tqdm.auto import tqdm

from gpcalc.catalogue.entries import Wheel

_POLL = 0.2  # seconds
# pip retries a request only once, because pooch repeats the whole of it.
_PIP_OPTIONS = ("--no-deps", "--only-binary=:all:", "--ignore-requires-python", "--no-input", "--retries=1")


def pip_download(wheel: Wheel, target: Path, stall_limit: float) -> None:
    """Make one attempt to save the wheel as `target`.

    Raises:
        ValueError: pip failed, or received nothing for `stall_limit` seconds. pooch retries after this kind of error.
        FileNotFoundError: There is no pip.
    """
    with tempfile.TemporaryDirectory(dir=target.parent) as name, tempfile.TemporaryFile(dir=name) as log:
        folder = Path(name)
        command = [*_pip_command(), "download", *_PIP_OPTIONS, "--dest", name, wheel.requirement]
        # With its temporary files in the folder too, pip's progress shows there.
        environment = os.environ | {"TMPDIR": name, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
        pip = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            _watch(pip, wheel, folder, stall_limit)
        finally:
            pip.kill()
            pip.wait()

        wheels = list(folder.glob("*.whl"))
        if pip.returncode != 0 or not wheels:
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines() or ["no output"]
            raise ValueError(f"pip failed: {lines[-1]}")
        wheels[0].replace(target)


def _pip_command() -> list[str]:
    """Return this Python's pip or, since some environments have none, any other."""
    if importlib.util.find_spec("pip"):
        return [sys.executable, "-m", "pip"]
    program = shutil.which("pip3") or shutil.which("pip")
    if program is None:
        raise FileNotFoundError("pip is not installed")
    return [program]


def _watch(pip: subprocess.Popen, wheel: Wheel, folder: Path, stall_limit: float) -> None:
    """Wait until pip ends, and show its progress, which is the size of the largest file in its folder."""
    stalled = 0.0  # seconds since the last new byte
    with tqdm(total=wheel.size, desc=f"Fetching {wheel.requirement}", unit="B", unit_scale=True) as bar:
        while pip.returncode is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                pip.wait(_POLL)
            gained = min(_largest_file(folder), wheel.size) - bar.n
            if gained > 0:
                bar.update(gained)
                stalled = 0.0
            else:
                stalled += _POLL
            if stalled > stall_limit:
                raise ValueError(f"pip received nothing for {stall_limit:g} s")


def _largest_file(folder: Path) -> int:
    """Return its size in bytes."""
    try:
        return max((path.stat().st_size for path in folder.rglob("*")), default=0)
    except OSError:  # pip has just moved a file
        return 0
