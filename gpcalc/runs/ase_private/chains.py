"""The private attributes of ASE's Nosé-Hoover chain integrators.

These integrators keep their own copy of the positions and momenta, and variables for the thermostat and the barostat.
ASE can neither report nor restore them, and it cannot change a target temperature or pressure. Making a new
integrator instead would reset the variables, and so change the trajectory.

An attribute is named by its path from the integrator, such as "_thermostat._eta".
"""

from operator import attrgetter
from typing import Any

from ase.md.md import MolecularDynamics

from gpcalc.errors import InputError

# What a step carries over to the next. The keys are the names in a checkpoint, and stay when ASE renames an attribute.
NVT_VARIABLES = {
    "q": "_q",  # positions, [atoms, 3]
    "p": "_p",  # momenta, [atoms, 3]
    "eta": "_thermostat._eta",  # coordinates of the chain that acts on the atoms, [links]
    "p_eta": "_thermostat._p_eta",  # their momenta
}
_NPT_VARIABLES = NVT_VARIABLES | {
    "xi": "_barostat._xi",  # coordinates of the chain that acts on the cell, [links]
    "p_xi": "_barostat._p_xi",  # their momenta
}
ISOTROPIC_NPT_VARIABLES = _NPT_VARIABLES | {
    "eps": "_eps",  # the logarithm of the factor by which the cell's lengths have grown
    "p_eps": "_p_eps",  # its momentum
    "volume0": "_volume0",  # the volume and the cell, [3, 3], from which they have grown
    "cell0": "_cell0",
}
ANISOTROPIC_NPT_VARIABLES = _NPT_VARIABLES | {
    "h": "_h",  # the cell, [3, 3]
    "p_g": "_p_g",  # its momenta, [3, 3]
}

# What is proportional to the target temperature: kT, and the masses of the chains (Q and R) and of the cell (W).
# Scaling the masses with kT keeps the time constants.
NVT_FOLLOWS_TEMPERATURE = ("_thermostat._kT", "_thermostat._Q")
NPT_FOLLOWS_TEMPERATURE = (*NVT_FOLLOWS_TEMPERATURE, "_barostat._kT", "_barostat._R", "_barostat._W")

TARGET_PRESSURE = "_pressure_au"  # eV/Å³


def read(dynamics: MolecularDynamics, path: str) -> Any:
    """Return the attribute at a path.

    Raises:
        InputError: This release of ASE has no such attribute.
    """
    try:
        return attrgetter(path)(dynamics)
    except AttributeError as error:
        raise InputError(
            f"this release of ASE keeps an integrator's state where gpcalc does not look: {error}"
        ) from None


def write(dynamics: MolecularDynamics, path: str, value: Any) -> None:
    """Replace the attribute at a path.

    Raises:
        InputError: This release of ASE has no such attribute.
    """
    read(dynamics, path)  # setattr alone would add an attribute that ASE never looks at
    owner_path, _, name = path.rpartition(".")
    owner = read(dynamics, owner_path) if owner_path else dynamics
    setattr(owner, name, value)
