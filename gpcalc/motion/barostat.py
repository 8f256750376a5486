"""The barostat of Martyna, Tobias and Klein (J. Chem. Phys. 101, 4177), with the masses and the splitting of ASE's.

The cell has a momentum, which is a symmetric matrix. An isotropic barostat is the same one, with that momentum kept a
multiple of the identity.
"""

from typing import NamedTuple

import numpy as np

from gpcalc.domain.structure import cell_volume
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.state import Bath
from gpcalc.motion.thermostats import NoseHooverChain

_SLOWNESS = 10  # its time constant over the thermostat's
_IDENTITY = np.eye(3)
_TINY = 1e-300


class Flow(NamedTuple):
    """What the cell's motion does during one inner step. All matrices are [3, 3], and close to the identity.

    Half a kick turns momenta into `momenta @ on_momenta + half_kick @ on_kick`, and the drift turns positions into
    `positions @ on_positions + move @ on_move`.
    """

    on_momenta: np.ndarray
    on_kick: np.ndarray
    on_positions: np.ndarray
    on_move: np.ndarray
    strain: float  # the largest logarithmic strain of the step, in any direction


class Barostat:
    """Moves the cell's momentum, which is part of a `Bath`."""

    def __init__(self, recipe: Recipe, freedom: int) -> None:
        self._timestep = recipe.timestep
        self._inner_timestep = recipe.inner_timestep
        self._anisotropic = recipe.anisotropic
        self._freedom = freedom
        damping = _SLOWNESS * recipe.damping
        self._mass_per_thermal_energy = (freedom + 3) / 3 * damping**2
        if recipe.anisotropic:
            self._chain = NoseHooverChain(freedom=6, first_weight=6, damping=damping)
        else:
            self._chain = NoseHooverChain(freedom=1, first_weight=9, damping=damping)

    def thermalise(self, bath: Bath) -> None:
        """Let the cell's own chain act for half a step."""
        assert bath.cell_momentum is not None
        kinetic = self._kinetic(bath)
        bath.cell_chain, scale, heat = self._chain.act(
            bath.cell_chain, kinetic, bath.thermal_energy, self._timestep / 2
        )
        bath.cell_momentum = scale * bath.cell_momentum
        bath.heat += heat

    def push(self, bath: Bath, cell: np.ndarray, tension: np.ndarray, kinetic: float) -> None:
        """Let the difference of the pressures act for half a step.

        `tension` is the volume times the stress, with the part that is due to the atoms' motion: [3, 3], in eV.
        """
        assert bath.cell_momentum is not None
        outwards = 2 * kinetic / self._freedom - bath.pressure * cell_volume(cell)
        if self._anisotropic:
            force = outwards * _IDENTITY - (tension + tension.T) / 2
        else:
            force = (outwards - sum(tension.diagonal().tolist()) / 3) * _IDENTITY
        bath.cell_momentum = bath.cell_momentum + self._timestep / 2 * force

    def flow(self, bath: Bath) -> Flow:
        """Solve the equations of motion of one inner step, during which the cell's momentum is constant."""
        assert bath.cell_momentum is not None
        rates = bath.cell_momentum / (self._mass_per_thermal_energy * bath.thermal_energy)
        if self._anisotropic:
            principal_rates, axes = np.linalg.eigh(rates)
        else:
            principal_rates = rates.diagonal()
            axes = _IDENTITY
        strains = (self._inner_timestep * principal_rates).tolist()
        from_volume = sum(strains) / self._freedom
        slowings = [-(strain + from_volume) / 2 for strain in strains]

        # A quantity x with x' = a x + b becomes x exp(a) + b (exp(a) - 1) / a in unit time.
        exponents = np.array([slowings, strains]) + _TINY  # which keeps zero out of the denominator
        changes = np.expm1(exponents)
        factors = np.concatenate([1 + changes, changes / exponents])  # [4, principal axes]
        on_momenta, on_positions, on_kick, on_move = (axes * factors[:, None]) @ axes.T
        return Flow(on_momenta, on_kick, on_positions, on_move, strain=max(map(abs, strains)))

    def energy(self, bath: Bath, cell: np.ndarray) -> float:
        """Return the barostat's part of the conserved energy."""
        chain_energy = self._chain.energy(bath.cell_chain, bath.thermal_energy)
        return self._kinetic(bath) + chain_energy + bath.pressure * cell_volume(cell)

    def _kinetic(self, bath: Bath) -> float:
        assert bath.cell_momentum is not None
        squares = float(np.vdot(bath.cell_momentum, bath.cell_momentum))
        return squares / (2 * self._mass_per_thermal_energy * bath.thermal_energy)
