"""The thermostats. Those that scale all momenta alike work on plain floats, and return the factor."""

import math
from typing import NamedTuple

import numpy as np

from gpcalc.motion.noise import AtomNoise, GlobalNoise
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.state import Bath, Chain
from gpcalc.motion.system import Bodies

# Three steps of these relative lengths make a scheme of fourth order (Yoshida, Phys. Lett. A 150, 262).
_OUTER_WEIGHT = 1 / (2 - 2 ** (1 / 3))
_WEIGHTS = (_OUTER_WEIGHT, 1 - 2 * _OUTER_WEIGHT, _OUTER_WEIGHT)


class NoseHooverChain(NamedTuple):
    """Three thermostats, each of which acts on the one before (Martyna, Klein and Tuckerman, J. Chem. Phys. 97, 2635).

    Each has the mass kT times the square of `damping`, and the first has `first_weight` times that.
    """

    freedom: int  # of what it acts on
    first_weight: int
    damping: float

    def act(self, chain: Chain, kinetic: float, thermal_energy: float, duration: float) -> tuple[Chain, float, float]:
        """Let the chain act on something that has this kinetic energy.

        Returns:
            The chain's new momenta, the factor for the momenta that it acts on, and the heat that it has taken.
        """
        first, second, third = chain
        mass = thermal_energy * self.damping**2
        first_mass = self.first_weight * mass
        target = self.freedom * thermal_energy
        scale = 1.0
        heat = 0.0
        for weight in _WEIGHTS:
            span = weight * duration
            half = span / 2

            # From the end of the chain to its head, each is pushed by the one before and slowed by the one after.
            third += half * (second * second / mass - thermal_energy)
            by_third = math.exp(-half / 2 * third / mass)
            second = (second * by_third + half * (first * first / first_mass - thermal_energy)) * by_third
            by_second = math.exp(-half / 2 * second / mass)
            first = (first * by_second + half * (2 * kinetic * scale * scale - target)) * by_second

            scale *= math.exp(-span * first / first_mass)
            heat += span * (target * first / first_mass + thermal_energy * (second + third) / mass)

            # And back again.
            first = (first * by_second + half * (2 * kinetic * scale * scale - target)) * by_second
            second = (second * by_third + half * (first * first / first_mass - thermal_energy)) * by_third
            third += half * (second * second / mass - thermal_energy)
        return (first, second, third), scale, heat

    def energy(self, chain: Chain, thermal_energy: float) -> float:
        """Return the chain's own kinetic energy."""
        first, second, third = chain
        squares = first * first / self.first_weight + second * second + third * third
        return squares / (2 * thermal_energy * self.damping**2)


class Bussi:
    """Stochastic velocity rescaling (Bussi, Donadio and Parrinello, J. Chem. Phys. 126, 014101, equation A7)."""

    def __init__(self, recipe: Recipe, freedom: int) -> None:
        self._memory = math.exp(-recipe.timestep / recipe.damping)
        self._noise = GlobalNoise(recipe.seed, others=freedom - 1)

    def act(self, bath: Bath, kinetic: float, step: int) -> float:
        """Draw the kinetic energy of one step later, and return the factor for the momenta."""
        if kinetic <= 0:  # no factor would set the atoms in motion
            return 1.0
        along, across = self._noise.at(step)
        share = (1 - self._memory) * bath.thermal_energy / 2
        new_kinetic = (math.sqrt(self._memory * kinetic) + math.sqrt(share) * along) ** 2 + share * across
        bath.heat += kinetic - new_kinetic
        return math.sqrt(new_kinetic / kinetic)


class Langevin:
    """The exact effect of friction and noise over one step. It follows a step of velocity Verlet.

    In that order the momenta at whole steps have no error of the time step, as long as the forces are harmonic.
    """

    def __init__(self, recipe: Recipe, bodies: Bodies) -> None:
        self._memory = math.exp(-recipe.timestep / recipe.damping)
        renewed = -math.expm1(-2 * recipe.timestep / recipe.damping)  # the share of the variance that is new
        self._widths = np.sqrt(renewed * bodies.masses)[:, None] * bodies.free  # [owned, 3], for kT = 1
        self._noise = AtomNoise(recipe.seed, bodies.ids)

    def act(self, momenta: np.ndarray, thermal_energy: float, step: int) -> None:
        """Change the owned atoms' momenta in place."""
        kicks = self._widths * self._noise.at(step)
        kicks *= math.sqrt(thermal_energy)
        momenta *= self._memory
        momenta += kicks
