"""One step of every ensemble. It is velocity Verlet, with the thermostat and the barostat around it:

    depart    the chains or Bussi's thermostat, half a kick, and the drift
              (the caller computes the forces)
    arrive    half a kick, and Langevin's thermostat
    measure   this rank's share of the sums
              (the caller adds up the ranks' shares)
    finish    hold the centre of mass, and the chains again

So the ranks meet only once in a step. They must also agree, before the next forces, whether their neighbour lists still
hold. `measure` therefore looks ahead to where the next drift will take each atom, and `finish` and `depart` add a bound
on what the thermostat and the barostat can change about that.

Multiple time steps (reversible RESPA: Tuckerman, Berne and Martyna, J. Chem. Phys. 97, 1990) are the same step, with
kicks and drifts as short as an inner step. `pass_by` comes between `depart` and `arrive`, once for each further inner
step. The thermostat and the barostat act only around the whole.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpcalc.domain.lattice import transform
from gpcalc.motion import explosion
from gpcalc.motion.barostat import Barostat, Flow
from gpcalc.motion.recipe import Recipe
from gpcalc.motion.state import Bath, Sums
from gpcalc.motion.system import Bodies, System
from gpcalc.motion.thermostats import Bussi, Langevin, NoseHooverChain

_MATRIX_FROM_VOIGT = np.array([[0, 5, 4], [5, 1, 3], [4, 3, 2]])


class State(NamedTuple):
    """One rank's atoms at a whole step. Per-atom arrays are [owned, 3]."""

    step: int
    cell: np.ndarray
    positions: np.ndarray
    momenta: np.ndarray
    half_kick: np.ndarray  # the momentum that the forces give in half a step, with the constraints applied
    bath: Bath
    sums: Sums


@dataclass(slots=True)
class Flight:
    """One rank's atoms on the way to a whole step. It owns its momenta and its bath, and changes them in place."""

    step: int  # the one that it leads to
    cell: np.ndarray
    positions: np.ndarray
    momenta: np.ndarray
    bath: Bath
    move: np.ndarray | None = None  # how far each atom has drifted, beyond following the cell; None at a start
    farthest: float = 0.0  # Å: no atom is further from where it was listed
    flow: Flow | None = None
    kinetic_before_noise: float = 0.0  # this rank's


class Reading(NamedTuple):
    """What one rank has measured, or all ranks together."""

    added: list[float]  # the potential energy, the kinetic energy, that before the noise, and then any vectors' parts
    largest: list[float]  # the squares of three lengths: `Sums.farthest`, and the moves by velocity and by force

    @property
    def stride(self) -> float:
        """A bound on any atom's next move, in Å."""
        return math.sqrt(self.largest[1]) + math.sqrt(self.largest[2])


def bath_energy(recipe: Recipe, freedom: int, bath: Bath, cell: np.ndarray) -> float:
    """Return what must be added to the atoms' energy to get the conserved one."""
    energy = bath.heat
    if recipe.has_chain:
        energy += NoseHooverChain(freedom, freedom, recipe.damping).energy(bath.chain, bath.thermal_energy)
    if recipe.ensemble == "npt":
        energy += Barostat(recipe, freedom).energy(bath, cell)
    return energy


class Integrator:
    """Moves one rank's atoms."""

    def __init__(self, recipe: Recipe, system: System, bodies: Bodies) -> None:
        self._recipe = recipe
        self._system = system
        self._has_ramp = recipe.has_ramp
        self._timestep = recipe.inner_timestep
        freedom = system.freedom
        self._chain = NoseHooverChain(freedom, freedom, recipe.damping) if recipe.has_chain else None
        self._bussi = Bussi(recipe, freedom) if recipe.thermostat == "bussi" else None
        self._langevin = Langevin(recipe, bodies) if recipe.thermostat == "langevin" else None
        self._barostat = Barostat(recipe, freedom) if recipe.ensemble == "npt" else None

        # These are all [owned, 3], because NumPy broadcasts slowly along an axis of three. Fixed coordinates have zero.
        self._free = bodies.free
        self._kick_per_force = self._timestep / 2 * bodies.free
        self._move_per_momentum = self._timestep / bodies.masses[:, None] * bodies.free
        self._free_masses = bodies.masses[:, None] * bodies.free
        self._per_free_mass = 1 / np.where(system.free_masses > 0, system.free_masses, np.inf)  # [3]

        # Where each atom is heading from its listed place, and its moves by velocity and by force.
        self._ahead = np.zeros((3, len(bodies.ids), 3))
        self._heading, self._coasting, self._falling = self._ahead

    def start(self, step: int, cell: np.ndarray, positions: np.ndarray, momenta: np.ndarray, bath: Bath) -> Flight:
        """Take atoms that are at a whole step already. Such a flight is measured and finished, but does not arrive."""
        return Flight(step, cell, positions, np.where(self._free, momenta, 0.0), bath.copy())

    def depart(self, state: State) -> Flight:
        """Make the part of the next step that comes before its forces.

        Raises:
            Explosion: If the thermostat or the cell runs away.
        """
        bath = state.bath.copy()
        sums = state.sums
        if self._has_ramp:
            self._follow_ramp(bath, state)

        scale = 1.0
        if self._bussi is not None:
            scale = self._bussi.act(bath, sums.kinetic, state.step)
        if self._barostat is not None:
            self._barostat.thermalise(bath)
        if self._chain is not None:
            scale = self._let_chain_act(bath, sums.kinetic)

        if self._barostat is None:
            flow = None
            momenta = state.momenta + state.half_kick if scale == 1 else scale * state.momenta + state.half_kick
            move = momenta * self._move_per_momentum
            positions = state.positions + move
            cell = state.cell
            distortion = abs(scale - 1)
        else:
            assert sums.tensors is not None
            virial, motion = sums.tensors
            self._barostat.push(bath, state.cell, virial - scale**2 * motion, scale**2 * sums.kinetic)
            flow = self._barostat.flow(bath)
            explosion.check_cell(state.cell, flow.strain)
            momenta = transform(state.momenta, scale * flow.on_momenta) + transform(state.half_kick, flow.on_kick)
            move = transform(momenta * self._move_per_momentum, flow.on_move)
            positions = transform(state.positions, flow.on_positions) + move
            cell = state.cell @ flow.on_positions
            distortion = (1 + abs(scale - 1)) * math.exp(1.5 * flow.strain) - 1

        # An atom's heading has three parts: its way so far, and its two moves. None has changed by a larger share than
        # `distortion`. The moves are together no longer than the stride, and the way no longer than heading and stride.
        farthest = sums.farthest + distortion * (sums.farthest + 2 * sums.stride)
        return Flight(state.step + 1, cell, positions, momenta, bath, move, farthest, flow)

    def half_kick(self, forces: np.ndarray) -> np.ndarray:
        """Return the momentum that the forces give the free coordinates in half a step."""
        return forces * self._kick_per_force

    def pass_by(self, flight: Flight, forces: np.ndarray) -> np.ndarray:
        """End one inner step with these forces and begin the next. Return how far each atom drifts in that."""
        half_kick = self.half_kick(forces)
        self._kick(flight, half_kick)
        self._kick(flight, half_kick)
        move = flight.momenta * self._move_per_momentum
        if flight.flow is not None:
            move = transform(move, flight.flow.on_move)
            flight.positions = transform(flight.positions, flight.flow.on_positions)
            flight.cell = flight.cell @ flight.flow.on_positions
        self._shift(flight, move)
        return move

    def hold_centre(self, flight: Flight, total_momentum: np.ndarray) -> float:
        """After `pass_by`, take back the motion of a fixed centre of mass. Return how far that moves any atom."""
        if not self._system.fixes_centre:
            return 0.0
        velocity = total_momentum * self._per_free_mass
        flight.momenta -= self._free_masses * velocity
        shift = -self._timestep * velocity
        if flight.flow is not None:
            shift = shift @ flight.flow.on_move
        self._shift(flight, self._free * shift)
        return math.hypot(*shift)

    @staticmethod
    def _shift(flight: Flight, move: np.ndarray) -> None:
        """Make new arrays, since neighbour lists may have been built at the old positions."""
        flight.positions = flight.positions + move
        flight.move = move if flight.move is None else flight.move + move

    @staticmethod
    def _kick(flight: Flight, half_kick: np.ndarray) -> None:
        flow = flight.flow
        if flow is None:
            flight.momenta += half_kick
        else:
            flight.momenta = transform(flight.momenta, flow.on_momenta) + transform(half_kick, flow.on_kick)

    def arrive(self, flight: Flight, half_kick: np.ndarray) -> None:
        """Give the momenta what the new forces and the noise add."""
        self._kick(flight, half_kick)
        if self._langevin is not None:
            flight.kinetic_before_noise = self._kinetic(flight.momenta)
            self._langevin.act(flight.momenta, flight.bath.thermal_energy, flight.step)

    def measure(
        self, flight: Flight, half_kick: np.ndarray, listed: np.ndarray, potential: float, virial: np.ndarray
    ) -> Reading:
        """Return this rank's share of what `finish` needs.

        Args:
            flight: The atoms, once they have arrived.
            half_kick: That of their forces.
            listed: Where they would be if they had only followed the cell since the last rebuild.
            potential: Their potential energy.
            virial: Their virial, in Voigt order.
        """
        kinetic = self._kinetic(flight.momenta)
        np.multiply(half_kick, self._move_per_momentum, out=self._falling)
        np.subtract(flight.positions, listed, out=self._heading)
        self._heading += self._coasting
        self._heading += self._falling
        largest = np.einsum("kij,kij->ki", self._ahead, self._ahead).max(axis=1, initial=0).tolist()

        added = [potential, kinetic, flight.kinetic_before_noise]
        if self._system.fixes_centre:
            added += np.einsum("ij->j", flight.momenta).tolist()
            added += np.einsum("ij->j", half_kick).tolist()
        if self._barostat is not None:
            motion = np.einsum("ij,ik->jk", flight.momenta, self._coasting) / self._timestep
            added += virial[_MATRIX_FROM_VOIGT].ravel().tolist()
            added += motion.ravel().tolist()
        return Reading(added, largest)

    def finish(self, flight: Flight, half_kick: np.ndarray, reading: Reading) -> State:
        """Make the rest of the step, given the reading of all ranks together.

        Raises:
            Explosion: If the thermostat runs away.
        """
        bath = flight.bath
        momenta = flight.momenta
        has_moved = flight.move is not None
        potential, kinetic, kinetic_before_noise, *vectors = reading.added
        farthest = math.sqrt(reading.largest[0])
        stride = reading.stride
        tensors = None if self._barostat is None else np.array(vectors[-18:]).reshape(2, 3, 3)

        if self._system.fixes_centre:
            total_momentum, total_kick = np.array(vectors[:6]).reshape(2, 3)
            velocity = total_momentum * self._per_free_mass
            velocity_change = total_kick * self._per_free_mass
            momenta -= self._free_masses * velocity
            half_kick = half_kick - self._free_masses * velocity_change
            kinetic = max(kinetic - float(total_momentum @ velocity) / 2, 0.0)
            # The momenta had no total when they departed, so before the noise they had that of the kick.
            kinetic_before_noise -= float(total_kick @ velocity_change) / 2
            if tensors is not None:
                tensors[1] -= np.outer(total_momentum, velocity)
            shift = self._timestep * (math.hypot(*velocity) + math.hypot(*velocity_change))
            farthest += shift
            stride += shift

        if has_moved and self._langevin is not None:
            bath.heat += kinetic_before_noise - kinetic
        if has_moved and self._barostat is not None:
            assert tensors is not None
            self._barostat.push(bath, flight.cell, tensors[0] - tensors[1], kinetic)
            self._barostat.thermalise(bath)
        if has_moved and self._chain is not None:
            scale = self._let_chain_act(bath, kinetic)
            momenta *= scale
            kinetic *= scale**2
            if tensors is not None:
                tensors[1] *= scale**2
            farthest += abs(scale - 1) * stride
            stride *= max(scale, 1)

        sums = Sums(potential, kinetic, farthest, stride, tensors)
        return State(flight.step, flight.cell, flight.positions, momenta, half_kick, bath, sums)

    def strides(self) -> np.ndarray:
        """Return [owned]: a bound on each atom's next move in Å, as of the last `measure`."""
        return np.linalg.norm(self._coasting, axis=1) + np.linalg.norm(self._falling, axis=1)

    def conserved_energy(self, state: State) -> float:
        """Return the energy of all ranks' atoms and of the bath."""
        of_bath = bath_energy(self._recipe, self._system.freedom, state.bath, state.cell)
        return state.sums.potential + state.sums.kinetic + of_bath

    def _follow_ramp(self, bath: Bath, state: State) -> None:
        """Set the targets of the next step. That changes the bath's energy, which is booked as work."""
        before = bath_energy(self._recipe, self._system.freedom, bath, state.cell)
        bath.thermal_energy, bath.pressure = self._recipe.targets(state.step)
        bath.heat += before - bath_energy(self._recipe, self._system.freedom, bath, state.cell)

    def _let_chain_act(self, bath: Bath, kinetic: float) -> float:
        """Move the atoms' chain on by half a step, and return the factor for their momenta."""
        assert self._chain is not None
        half_step = self._recipe.timestep / 2
        bath.chain, scale, heat = self._chain.act(bath.chain, kinetic, bath.thermal_energy, half_step)
        bath.heat += heat
        explosion.check_bath(kinetic * scale * scale, [bath.heat, *bath.chain, *bath.cell_chain])
        return scale

    def _kinetic(self, momenta: np.ndarray) -> float:
        """Return the owned atoms' kinetic energy, and leave their moves by velocity in `_coasting`."""
        np.multiply(momenta, self._move_per_momentum, out=self._coasting)
        return float(np.einsum("ij,ij->", momenta, self._coasting)) / (2 * self._timestep)
