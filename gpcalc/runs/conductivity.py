"""The thermal conductivity and its error, from samples of the heat flux, by the formula of Green and Kubo:

    conductivity(t) = 1 / (V kB T²) · ∫ from 0 to t of <J(0) J(s)> ds, along each axis

The samples are cut into blocks, and the scatter between the blocks gives the error.

An atom that moves carries its energy along, whose zero is arbitrary. In a mixture the flux therefore holds an arbitrary
multiple of each element's current. The conductivity is defined with no flow of matter, so the currents are projected
out. That takes two steps: first what moves with the flux at the same instant, and then, for the currents that diffuse,
what moves with it in the long run. That is the Schur complement of the matrix of Onsager's coefficients.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import units

from gpcalc.dynamics.statistics import HeatFluxes
from gpcalc.errors import InputError
from gpcalc.motion.recipe import PICOSECOND

_BLOCKS = 12  # at least
_LEAST_BLOCK = 8  # samples
_GROWTH = 1.25  # from one lag at which a plateau is looked for to the next
_STILL = 1e-6  # of a thermal current: one that varies less than this is conserved
_MOST_DISAGREEMENT = 0.1  # between the mean temperatures of runs that are averaged
_WATTS_PER_METRE_KELVIN = units.J / (units.second * units.m)


@dataclass(frozen=True)
class Conductivity:
    """`gpcalc.thermal_conductivity` describes the attributes."""

    temperature: float
    lags: np.ndarray
    running: np.ndarray
    band: np.ndarray
    value: float | None = None
    error: float | None = None
    by_axis: tuple[float, ...] | None = None
    window: tuple[float, float] | None = None
    reason: str | None = None

    def __str__(self) -> str:
        if self.value is None or self.window is None:
            return f"no conductivity: {self.reason}"
        start, end = self.window
        return (
            f"{self.value:.3g} ± {self.error:.2g} W/(m K) at {self.temperature:.0f} K, "
            f"from lags of {start:.3g} to {end:.3g} ps"
        )


def estimate(runs: Sequence[HeatFluxes]) -> Conductivity:
    """Average runs of one material under the same conditions. They may differ in length and in the number of atoms.

    Raises:
        InputError: If they cannot be averaged, or have no volume.
    """
    _check_alike(runs)
    temperature = float(np.concatenate([run.temperatures for run in runs]).mean())
    samples = [len(run.times) for run in runs]
    length = min(sum(samples) // _BLOCKS, *samples)
    if length < _LEAST_BLOCK or not temperature:
        nothing = np.empty(0)
        reason = f"that takes {_BLOCKS * _LEAST_BLOCK} samples of moving atoms, and {_LEAST_BLOCK} in every run"
        return Conductivity(temperature, nothing, nothing, nothing, reason=reason)

    blocks = np.concatenate([_blocks_of(run, length) for run in runs])  # [blocks, samples, 1 + elements, axis]
    flux = blocks[:, :, 0]
    thermal = (temperature * runs[0].volumes.mean()) ** -0.5  # one proton's current, on the blocks' scale
    currents = _whitened(blocks[:, :, 1:], least=_STILL * thermal)
    for current in currents:
        flux = flux - np.mean(flux * current) * current
    flux = _without_diffusion(flux, currents)

    spacing = runs[0].times[1] - runs[0].times[0]
    by_axis = _integral(flux, flux) * spacing / _WATTS_PER_METRE_KELVIN  # [blocks, lags, axis]
    curves = by_axis.mean(axis=2)
    lags = np.arange(curves.shape[1]) * spacing / PICOSECOND
    window = _plateau(curves)
    if window is None:
        reason = "the running integral has not levelled off; make the runs longer"
        return Conductivity(temperature, lags, curves.mean(axis=0), _half_width(curves), reason=reason)
    values = curves[:, window].mean(axis=1)
    return Conductivity(
        temperature,
        lags,
        running=curves.mean(axis=0),
        band=_half_width(curves),
        value=float(values.mean()),
        error=float(_half_width(values)),
        by_axis=tuple(by_axis[:, window].mean(axis=(0, 1)).tolist()),
        window=(float(lags[window][0]), float(lags[window][-1])),
    )


def _check_alike(runs: Sequence[HeatFluxes]) -> None:
    if not all(run.volumes.all() for run in runs):
        raise InputError("a conductivity needs a volume, but the cell is missing or not 3D")
    if any(run.currents.keys() != runs[0].currents.keys() for run in runs):
        raise InputError("the runs have different elements, so their conductivities cannot be averaged")
    spacings = [run.times[1] - run.times[0] for run in runs if len(run.times) > 1]
    if not np.allclose(spacings, spacings[:1], rtol=1e-6):
        listed = ", ".join(f"{spacing / units.fs:g}" for spacing in spacings)
        raise InputError(f"the runs must sample the heat flux equally often, but do so every {listed} fs")
    temperatures = [run.temperatures.mean() for run in runs]
    if np.ptp(temperatures) > _MOST_DISAGREEMENT * max(temperatures):
        listed = ", ".join(f"{kelvin:.0f}" for kelvin in temperatures)
        raise InputError(f"the runs are at {listed} K, which is too far apart to average their conductivities")


def _blocks_of(run: HeatFluxes, length: int) -> np.ndarray:
    """Cut the flux and the currents into blocks, scaled so that the formula needs no further factor."""
    series = np.stack([run.total, *run.currents.values()], axis=1)
    series = series - series.mean(axis=0)  # a drift of the whole cell adds a constant
    series /= np.sqrt(run.volumes.mean() * units.kB) * run.temperatures.mean()
    count = len(series) // length
    return series[len(series) - count * length :].reshape(count, length, -1, 3)


def _whitened(currents: np.ndarray, least: float) -> list[np.ndarray]:
    """Return mixtures of the currents that are uncorrelated and of unit variance, without those that are conserved."""
    covariance = np.einsum("bsia,bsja->ij", currents, currents) / currents[:, :, 0].size
    variances, directions = np.linalg.eigh(covariance)
    floor = max(least**2, _STILL**2 * variances.max())
    return [
        np.einsum("bsia,i->bsa", currents, direction) / np.sqrt(variance)
        for variance, direction in zip(variances, directions.T, strict=True)
        if variance > floor
    ]


def _without_diffusion(flux: np.ndarray, currents: list[np.ndarray]) -> np.ndarray:
    """Subtract the mixture of the diffusing currents that leaves the least conductivity."""
    if not currents:
        return flux
    curves = _integral(flux, flux).mean(axis=2)
    window = _plateau(curves) or slice(curves.shape[1] // 8, curves.shape[1] // 4 + 1)

    def coefficient(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Onsager's, in each block."""
        return _integral(first, second)[:, window].mean(axis=(1, 2))

    onsager = [[coefficient(first, second).mean() for second in currents] for first in currents]
    for direction in np.linalg.eigh(onsager)[1].T:
        current = np.tensordot(direction, currents, axes=1)
        own = coefficient(current, current)
        if own.mean() > 2 * _half_width(own):  # in a solid or within a molecule, there is only noise to divide by
            flux = flux - coefficient(flux, current).mean() / own.mean() * current
    return flux


def _integral(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """From two [blocks, samples, axis]: the running integral of their symmetric correlation, over half a block."""
    length = first.shape[1]
    spectrum = np.fft.rfft(first, 2 * length, axis=1) * np.fft.rfft(second, 2 * length, axis=1).conj()
    sums = np.fft.irfft(spectrum.real, 2 * length, axis=1)[:, : length // 2 + 1]
    correlation = sums / (length - np.arange(sums.shape[1]))[:, None]
    return correlation.cumsum(axis=1) - (correlation + correlation[:, :1]) / 2


def _half_width(by_block: np.ndarray) -> np.ndarray:
    """That of the 95% confidence interval of the mean over the first axis."""
    from scipy.special import stdtrit  # slow to import

    count = len(by_block)
    return stdtrit(count - 1, 0.975) * by_block.std(axis=0, ddof=1) / np.sqrt(count)


def _plateau(curves: np.ndarray) -> slice | None:
    """Find the first lag t at which the means from t to 2t, to 4t and to 8t agree. Return the lags from 2t to 4t."""
    lag = 1
    while 8 * lag <= curves.shape[1]:
        early, middle, late = (curves[:, start : 2 * start].mean(axis=1) for start in (lag, 2 * lag, 4 * lag))
        if all(abs(step.mean()) <= _half_width(step) for step in (middle - early, late - middle)):
            return slice(2 * lag, 4 * lag)
        lag = max(lag + 1, int(_GROWTH * lag))
    return None
