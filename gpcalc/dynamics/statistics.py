"""What a run has recorded: mean squared displacements, distribution functions, heat flux, and differences of forces."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement

import numpy as np
from ase import units
from ase.data import chemical_symbols

from gpcalc.motion import differences, heat_flux
from gpcalc.motion.displacements import lag_at


@dataclass(frozen=True)
class MeanSquaredDisplacements:
    """The mean squared displacement of each element against the lag. `msd["O"]` is short for `msd.by_element["O"]`.

    The first lag is zero. The next 16 are evenly spaced, and from there on each doubling of the lag has eight.

    Attributes:
        times: `[lags]`, in ASE's units of time.
        by_element: For each symbol, `[lags]` in Å². Atoms that are wholly fixed are left out.
        by_group: For each symbol, `[groups, lags]` in Å²: the same for up to 16 separate groups of its atoms. Their
            scatter gives an error bar.
        group_sizes: For each symbol, `[groups]`: the atoms in each group.
        origin_counts: `[lags]`: the time origins over which each lag is averaged.
    """

    times: np.ndarray
    by_element: dict[str, np.ndarray]
    by_group: dict[str, np.ndarray]
    group_sizes: dict[str, np.ndarray]
    origin_counts: np.ndarray

    def __getitem__(self, symbol: str) -> np.ndarray:
        return self.by_element[symbol]

    @classmethod
    def from_variables(cls, variables: Mapping[str, np.ndarray]) -> "MeanSquaredDisplacements | None":
        """Read the arrays of a checkpoint. Return None if they hold no sample."""
        if not variables.get("msd_samples", 0):
            return None
        origin_counts = variables["msd_origin_counts"]
        lags = np.array([0, *map(lag_at, range(len(origin_counts)))])
        by_element = {}
        by_group = {}
        group_sizes = {}
        for index, number in enumerate(variables["msd_numbers"]):
            sizes = variables["msd_group_sizes"][index]
            has_atoms = sizes > 0
            if not has_atoms.any():
                continue
            sums = variables["msd_squares"][:, index, has_atoms].T / origin_counts  # [groups, lags after the first]
            sums = np.column_stack([np.zeros(len(sums)), sums])
            symbol = chemical_symbols[number]
            by_element[symbol] = sums.sum(axis=0) / sizes.sum()
            by_group[symbol] = sums / sizes[has_atoms, None]
            group_sizes[symbol] = sizes[has_atoms]
        return cls(
            times=lags * float(variables["msd_spacing"]),
            by_element=by_element,
            by_group=by_group,
            group_sizes=group_sizes,
            origin_counts=np.concatenate([[variables["msd_samples"]], origin_counts]),
        )


@dataclass(frozen=True)
class RadialDistributions:
    """The partial radial distribution function g(r) of each pair of elements. `rdf["O", "H"]` takes either order.

    Attributes:
        distances: `[bins]`, in Å: the middles of 200 equal bins from zero to the cutoff.
        by_pair: For each pair of symbols, with the lighter element first, `[bins]`. It is 1 where there are as many
            neighbours as the mean density in the cell would give.
        samples: How many steps it is averaged over.
    """

    distances: np.ndarray
    by_pair: dict[tuple[str, str], np.ndarray]
    samples: int

    def __getitem__(self, pair: tuple[str, str]) -> np.ndarray:
        first, second = pair
        return self.by_pair[pair if pair in self.by_pair else (second, first)]

    @classmethod
    def from_variables(cls, variables: Mapping[str, np.ndarray]) -> "RadialDistributions | None":
        """Read the arrays of a checkpoint. Return None if they hold no sample."""
        samples = int(variables.get("rdf_samples", 0))
        if not samples:
            return None
        neighbours = variables["rdf_neighbours"]
        edges = np.linspace(0, float(variables["rdf_cutoff"]), neighbours.shape[1] + 1)
        shell_volumes = 4 / 3 * np.pi * np.diff(edges**3)
        symbols = [chemical_symbols[number] for number in variables["rdf_numbers"]]
        counts = dict(zip(symbols, variables["rdf_atom_counts"].tolist(), strict=True))
        by_pair = {}
        for (first, second), row in zip(combinations_with_replacement(symbols, 2), neighbours, strict=True):
            by_pair[first, second] = row / shell_volumes / float(samples * counts[first] * counts[second])
        return cls(distances=(edges[:-1] + edges[1:]) / 2, by_pair=by_pair, samples=samples)


@dataclass(frozen=True)
class HeatFluxes:
    """The samples of the heat flux. Fluxes are in eV Å per ASE's unit of time, and are not divided by the volume.

    Attributes:
        times: `[samples]`, in ASE's units of time.
        total: `[samples, 3]`: the potential part, and the energy that the atoms carry along.
        potential: `[samples, 3]`: the potential part alone.
        currents: For each symbol, `[samples, 3]`: the sum of its atoms' velocities.
        temperatures: `[samples]`, in K.
        volumes: `[samples]`, in Å³.
    """

    times: np.ndarray
    total: np.ndarray
    potential: np.ndarray
    currents: dict[str, np.ndarray]
    temperatures: np.ndarray
    volumes: np.ndarray

    @classmethod
    def from_variables(cls, variables: Mapping[str, np.ndarray]) -> "HeatFluxes | None":
        """Read the arrays of a checkpoint. Return None if they hold no sample."""
        rows = variables.get("heat_flux")
        if rows is None or not len(rows):
            return None
        symbols = [chemical_symbols[number] for number in variables["heat_flux_numbers"]]
        currents = rows[:, heat_flux.CURRENTS].reshape(len(rows), len(symbols), 3).swapaxes(0, 1)
        freedom = max(int(variables["heat_flux_freedom"]), 1)
        return cls(
            times=rows[:, heat_flux.STEP] * float(variables["heat_flux_timestep"]),
            total=rows[:, heat_flux.FLUX],
            potential=rows[:, heat_flux.POTENTIAL_FLUX],
            currents=dict(zip(symbols, currents, strict=True)),
            temperatures=2 * rows[:, heat_flux.KINETIC_ENERGY] / (freedom * units.kB),
            volumes=rows[:, heat_flux.VOLUME],
        )


@dataclass(frozen=True)
class ForceDifferences:
    """How much a student's forces have differed from its teacher's. Each attribute is `[comparisons]`.

    Attributes:
        steps: Those at which the two were compared.
        rms: The root mean square over all components, in eV/Å.
        largest: The length of the largest difference on any atom, in eV/Å.
        conserved_energies: In eV.
    """

    steps: np.ndarray
    rms: np.ndarray
    largest: np.ndarray
    conserved_energies: np.ndarray

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> "ForceDifferences":
        """Copy rows as `motion/differences.py` lays them out."""
        columns = rows.T[[differences.RMS, differences.LARGEST, differences.CONSERVED_ENERGY]]
        return cls(rows[:, differences.STEP].astype(int), *columns)


@dataclass(frozen=True)
class ForceDeviations:
    """How much the members of a committee have disagreed. Each attribute is `[steps]`.

    Attributes:
        steps: Every step of the run.
        largest: The largest deviation on any atom, in eV/Å. An atom's deviation is the root mean square distance of
            the members' forces from their mean.
    """

    steps: np.ndarray
    largest: np.ndarray
