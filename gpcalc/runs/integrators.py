"""Which integrators can be resumed, and their state as arrays and JSON."""

import json
from typing import Any

import numpy as np
from ase.md.md import MolecularDynamics

from gpcalc.dynamics.dynamics import Dynamics
from gpcalc.errors import InputError
from gpcalc.runs.ase_private import chains

ON_RANKS = "Dynamics"  # the name of gpcalc's own, which gives its state itself

# For each of ASE's, the variables that it carries from step to step besides the atoms and the random numbers.
# Each has its name in a checkpoint, and the path of its attribute.
INTEGRATORS: dict[str, dict[str, str]] = {
    "VelocityVerlet": {},
    "Langevin": {},
    "Andersen": {},
    "Bussi": {"transferred_energy": "transferred_energy"},
    "NVTBerendsen": {},
    "NPTBerendsen": {},
    "NoseHooverChainNVT": chains.NVT_VARIABLES,
    "IsotropicMTKNPT": chains.ISOTROPIC_NPT_VARIABLES,
    "MTKNPT": chains.ANISOTROPIC_NPT_VARIABLES,
}


def integrator_name(dynamics: object) -> str:
    """Return the integrator's key in `INTEGRATORS`, or `ON_RANKS`.

    Raises:
        InputError: It is not one of these very classes. Even a subclass may have state that would not be saved.
    """
    kind = type(dynamics)
    if kind is Dynamics:
        return ON_RANKS
    if kind.__name__ not in INTEGRATORS or not kind.__module__.startswith("ase."):
        raise InputError(
            f"{kind.__name__} cannot be checkpointed; gpcalc's Dynamics can, and ASE's {', '.join(INTEGRATORS)}"
        )
    return kind.__name__


def variables(dynamics: MolecularDynamics) -> dict[str, np.ndarray]:
    """Return the integrator's variables, by their names in a checkpoint. Later steps do not change these arrays."""
    if isinstance(dynamics, Dynamics):
        return dynamics.variables()
    paths = INTEGRATORS[integrator_name(dynamics)]
    return {name: np.array(chains.read(dynamics, path)) for name, path in paths.items()}


def set_variables(dynamics: MolecularDynamics, stored: dict[str, np.ndarray]) -> None:
    """Give the integrator the variables of a checkpoint. If any does not fit, none is changed."""
    if isinstance(dynamics, Dynamics):
        dynamics.set_variables(stored)
        return
    for name, current in variables(dynamics).items():
        if stored[name].shape != current.shape:
            raise InputError(
                f"the run's {name} has shape {stored[name].shape}, not {current.shape}: is the chain the same?"
            )
    for name, path in INTEGRATORS[integrator_name(dynamics)].items():
        value = stored[name].copy() if stored[name].ndim else stored[name].item()
        chains.write(dynamics, path, value)


def setup(dynamics: MolecularDynamics) -> dict[str, Any]:
    """Return the arguments that must be the same on a resume. Those of ASE's integrators are not compared."""
    return dynamics.setup() if isinstance(dynamics, Dynamics) else {}


def random_state(dynamics: MolecularDynamics) -> Any:
    """Return the state of the integrator's random numbers as data that JSON holds, or None if it draws none."""
    rng = getattr(dynamics, "rng", None)
    if rng is None:
        return None
    # If it is not a Generator, it is a RandomState or the module numpy.random.
    state = rng.bit_generator.state if isinstance(rng, np.random.Generator) else rng.get_state(legacy=False)
    return json.loads(json.dumps(state, default=lambda array: array.tolist()))


def set_random_state(dynamics: Any, state: Any) -> None:
    """Make the integrator's random numbers go on from a state that `random_state` has returned."""
    if state is None:
        return
    current = random_state(dynamics)
    if state.keys() != current.keys() or state["bit_generator"] != current["bit_generator"]:
        raise InputError(f"the run drew its random numbers from another kind of rng, on {state['bit_generator']}")
    if isinstance(dynamics.rng, np.random.Generator):
        dynamics.rng.bit_generator.state = state
    else:
        dynamics.rng.set_state(state)
