"""A trajectory has the same bits wherever it is stopped, and whatever happens at the stops."""

import io
import json

import numpy as np
import pytest
from ase.constraints import FixCom

from gpcalc import InputError
from tests.dynamics.systems import ENSEMBLES, assert_same_state, dynamics, fluid, motion
from tests.helpers import copper, slow
from tests.toy_models import Toy

STEPS = 120
RECORDING = {"msd_interval": 2, "rdf_interval": 15, "rdf_cutoff": 5.0}
CASES = [("langevin", 1)]
CASES += [slow(name, workers) for name in ENSEMBLES for workers in (1, 3) if (name, workers) not in CASES]


def prepared(calc, name, **arguments):
    atoms = fluid(calc, counts=(8, 2, 2))
    if name != "nve":
        atoms.set_constraint(FixCom())
        arguments = {"temperature_K": [900, 1500, 600], "ramp_steps": 100} | arguments
    return dynamics(atoms, name, **RECORDING | arguments)


def through_a_file(variables):
    file = io.BytesIO()
    np.savez(file, **variables)
    file.seek(0)
    return dict(np.load(file, allow_pickle=False))


def resumed(md, calc, name, **arguments):
    successor = prepared(calc, name, **arguments)
    successor.atoms.cell = md.atoms.cell.copy()
    successor.atoms.positions = md.atoms.positions
    successor.atoms.set_momenta(md.atoms.get_momenta(), apply_constraint=False)
    successor.nsteps = md.nsteps
    assert successor.setup() == json.loads(json.dumps(md.setup()))
    successor.set_variables(through_a_file(md.variables()))
    return successor


@pytest.mark.parametrize(("name", "workers"), CASES)
def test_stops_and_resumes_change_nothing(pooled, name, workers):
    calc = pooled(Toy, workers=workers, dtype="float64")
    unbroken = prepared(calc, name)
    first_owners = []
    unbroken.attach(lambda: first_owners.append(unbroken.variables()["owners"]), interval=0)
    unbroken.run(STEPS)
    if workers > 1:
        assert (unbroken.variables()["owners"] != first_owners[0]).any(), "the atoms were never divided again"

    md = prepared(calc, name)
    md.attach(lambda: calc.get_forces(copper(1)), interval=11)  # which replaces the ranks' lists
    md.run(17)
    for _ in md.irun(20):
        pass
    while md.nsteps < STEPS:
        md = resumed(md, calc, name, seed=None)
        md.run(min(9, STEPS - md.nsteps))
    assert_same_state(md, unbroken)


@pytest.mark.slow
def test_a_resume_on_other_ranks_goes_on_with_the_same_run(pooled):
    md = prepared(pooled(Toy, workers=3, dtype="float64"), "langevin")
    md.run(40)
    successor = resumed(md, pooled(Toy, workers=1, dtype="float64"), "langevin")
    md.run(20)
    successor.run(20)
    assert motion(successor.atoms) == pytest.approx(motion(md.atoms), abs=1e-10)
    assert successor.get_msd()["O"] == pytest.approx(md.get_msd()["O"], abs=1e-10)
    assert successor.get_rdf()["O", "C"] == pytest.approx(md.get_rdf()["O", "C"], abs=1e-10)


def test_a_resume_refuses_what_does_not_fit(pooled):
    calc = pooled(Toy, workers=1, dtype="float64")
    md = prepared(calc, "langevin")
    md.run(20)
    with pytest.raises(InputError, match="seed was 5, not 6"):
        resumed(md, calc, "langevin", seed=6)
    with pytest.raises(InputError, match="ramp_steps was 100, not 50"):
        resumed(md, calc, "langevin", ramp_steps=50)
    for name in md.variables():
        with pytest.raises(InputError, match=f"lacks {name}"):
            md.set_variables({other: array for other, array in md.variables().items() if other != name})
