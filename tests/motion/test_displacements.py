"""The schedule of the time origins, over a run that is long for a test."""

import numpy as np
from numpy.testing import assert_allclose

from gpcalc.dynamics.statistics import MeanSquaredDisplacements
from gpcalc.motion import displacements
from gpcalc.motion.system import Bodies, System


def test_the_lags_grow_with_the_run_and_the_origins_with_its_logarithm():
    """Two atoms fly apart, while their centre of mass drifts."""
    numbers = np.array([1, 2])
    free = np.ones((2, 3), bool)
    bodies = Bodies(np.arange(2), numbers, np.array([1.0, 3.0]), free, displacements.assign_groups(numbers, free))
    system = System.of(bodies, pbc=np.ones(3, bool), fixes_centre=False)
    tallies = displacements.empty_tallies(system, bodies, spacing=0.5)
    velocities = np.array([[3, 5, 0], [-1, 5, 0]])
    arrays = {}
    for sample in range(2100):
        arrays = arrays | {displacements.TRAVELLED: velocities * 0.5 * sample}
        tallies, arrays = displacements.sample(tallies, arrays, system, bodies, add_up=lambda values: values)
        assert len(arrays) - 1 <= max(np.log2(sample + 1), 2)

    msd = MeanSquaredDisplacements.from_variables(tallies)
    assert msd.times[-1] == 0.5 * 2048 and (np.diff(msd.times) > 0).all()
    assert_allclose(msd["H"], 9 * msd.times**2)
    assert_allclose(msd["He"], msd.times**2)
    # From the ninth lag on, the origins are no further apart than the lag, so the windows cover the run.
    assert (msd.origin_counts[9:] >= (2099 / 2 - msd.times[9:]) / msd.times[9:]).all()
