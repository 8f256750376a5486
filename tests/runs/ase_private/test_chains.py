"""These fail when a release of ASE renames, adds or reinterprets what gpcalc reads and writes in its integrators."""

import copy

import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.md import nose_hoover_chain

from benchmarks.structures import heat
from gpcalc import InputError
from gpcalc.runs.ase_private import chains
from gpcalc.runs.integrators import INTEGRATORS, variables
from tests.helpers import copper
from tests.runs.test_run import make

# ASE's bookkeeping. A checkpoint holds the step by itself, and the integrator's `run` sets the limit.
NOT_STATE = {"nsteps", "max_steps"}


def numbers_in(owner, prefix=""):
    """Copies of every number and array of an integrator and of its chains, by their paths."""
    found = {}
    for name, value in vars(owner).items():
        if isinstance(value, int | float | np.number | np.ndarray):
            found[prefix + name] = copy.copy(value)
        elif type(value).__module__.startswith("ase.md."):
            found |= numbers_in(value, f"{prefix}{name}.")
    return found


@pytest.mark.parametrize("name", INTEGRATORS)
def test_every_variable_that_a_step_changes_is_in_the_checkpoint(name):
    dynamics = make(name)
    dynamics.run(2)
    before = numbers_in(dynamics)
    dynamics.run(2)
    changed = {path for path, value in numbers_in(dynamics).items() if not np.array_equal(value, before.get(path))}
    saved = set(INTEGRATORS[name].values())
    assert saved <= before.keys()
    for path in changed - saved - NOT_STATE:
        # Some integrators leave a step's intermediate values in attributes. The next step must not depend on them.
        spoiled = make(name)
        spoiled.run(3)
        chains.write(spoiled, path, chains.read(spoiled, path) * np.nan)
        spoiled.run(1)
        np.testing.assert_array_equal(spoiled.atoms.get_momenta(), dynamics.atoms.get_momenta(), err_msg=path)


def chain_at(name, kelvin, gigapascal):
    atoms = heat(copper(1), 300)
    atoms.calc = EMT()
    barostat = {} if name == "NoseHooverChainNVT" else {"pressure_au": gigapascal * units.GPa, "pdamp": 20}
    return getattr(nose_hoover_chain, name)(atoms, 4 * units.fs, temperature_K=kelvin, tdamp=5, **barostat)


@pytest.mark.parametrize(
    ("name", "paths"),
    [
        ("NoseHooverChainNVT", chains.NVT_FOLLOWS_TEMPERATURE),
        ("IsotropicMTKNPT", chains.NPT_FOLLOWS_TEMPERATURE),
        ("MTKNPT", chains.NPT_FOLLOWS_TEMPERATURE),
    ],
)
def test_changed_targets_act_as_if_the_integrator_had_been_made_with_them(name, paths):
    changed = chain_at(name, kelvin=300, gigapascal=0)
    for path in paths:
        chains.write(changed, path, 4 * chains.read(changed, path))  # a power of two rounds nothing
    if name != "NoseHooverChainNVT":
        chains.write(changed, chains.TARGET_PRESSURE, 2 * units.GPa)
    made = chain_at(name, kelvin=1200, gigapascal=2)
    changed.run(5)
    made.run(5)
    np.testing.assert_equal(variables(changed), variables(made))


def test_an_attribute_that_is_gone_is_an_error_and_is_not_made():
    dynamics = make("MTKNPT")
    del dynamics._pressure_au, dynamics._barostat._xi
    with pytest.raises(InputError, match=r"this release of ASE .*_pressure_au"):
        chains.write(dynamics, chains.TARGET_PRESSURE, 1.0)
    with pytest.raises(InputError, match=r"this release of ASE .*_xi"):
        variables(dynamics)
