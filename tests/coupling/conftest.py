import pytest

from gpcalc import attach_lammps
from gpcalc.coupling.library import start_lammps
from tests.coupling.pairs import ELEMENTS, Pairs


@pytest.fixture
def new_lammps(needs_lammps, tmp_path, monkeypatch):
    """Starts a plain LAMMPS in an empty folder."""
    monkeypatch.chdir(tmp_path)
    instances = []

    def start(log="none"):
        instances.append(start_lammps(["-log", log, "-screen", "none", "-nocite"]))
        return instances[-1]

    yield start
    for lammps in instances:
        lammps.close()


@pytest.fixture
def pairs(pooled):
    return pooled(Pairs, workers=2, dtype="float64")


@pytest.fixture
def attached(new_lammps, pairs):
    """A LAMMPS with no box yet, whose potential is `Pairs`. It writes log.lammps."""
    lammps = new_lammps("log.lammps")
    attach_lammps(lammps, pairs, ELEMENTS)
    return lammps
