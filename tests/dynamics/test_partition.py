"""Ranks keep their atoms while that serves, and get new ones when it does not."""

import numpy as np
import pytest
from ase import units
from ase.neighborlist import neighbor_list

from gpcalc import Dynamics
from gpcalc.motion.balance import Balance
from tests.dynamics.systems import dynamics, fluid
from tests.toy_models import CUTOFF, Nothing, Toy


@pytest.mark.slow
def test_atoms_that_cross_the_cells_face_cost_no_more_traffic(pooled):
    """A long block flies along itself. A rank whose box had grown over the cell would be offered every atom."""

    def bytes_per_step(speed):
        calc = pooled(Nothing, workers=3, dtype="float64", skin=0.0)  # it rebuilds on every step
        atoms = fluid(calc, counts=(60, 2, 2), kelvin=0)
        atoms.translate(atoms.cell[0] / 120)  # the face lies between two layers
        atoms.set_velocities(np.tile(speed * atoms.cell[0] / atoms.cell.lengths()[0] / units.fs, (len(atoms), 1)))
        md = Dynamics(atoms, units.fs, ensemble="nve")
        md.run(0)
        owners = md.variables()["owners"]
        md.run(30)
        assert (md.variables()["owners"] == owners).all()
        return sum(rank.bytes_exchanged for rank in calc.report().ranks)

    assert bytes_per_step(speed=2.0) == pytest.approx(bytes_per_step(speed=0.0), rel=0.02)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:atoms .* apart")
def test_the_halos_of_a_fluid_that_mixes_stay_small(pooled):
    calc = pooled(Toy, workers=3, dtype="float64")
    atoms = fluid(calc, counts=(24, 2, 2), kelvin=8000)
    md = dynamics(atoms, "nve")
    ghosts = []
    md.attach(lambda: ghosts.append(sum(rank.ghosts for rank in calc.report().ranks)), interval=20)
    steps_before = calc.report().steps
    md.run(0)
    first_owners = md.variables()["owners"]
    md.run(600)
    repartitions = calc.report().steps - steps_before - 601
    assert 1 < repartitions < 20

    receivers, senders = neighbor_list("ij", atoms, CUTOFF + 0.6)
    is_split = first_owners[receivers] != first_owners[senders]
    with_first_owners = len(set(zip(first_owners[receivers[is_split]], senders[is_split], strict=True)))
    assert np.mean(ghosts[-10:]) < with_first_owners / 2


def steps_until_spent(balance, largest_load, ranks=4):
    for steps in range(1000):
        if balance.is_spent(ranks):
            return steps
        balance = balance.after_step(work=1000.0 * ranks, ghosts=0, largest_load=largest_load, ranks=ranks)
    return None


def test_a_partition_lasts_until_it_has_wasted_its_price():
    measured = Balance(weighted=True).after_step(work=4000, ghosts=0, largest_load=1100, ranks=4)
    assert steps_until_spent(measured, largest_load=1115) is None
    assert steps_until_spent(measured, largest_load=1100 * 1.12) == 22
    assert steps_until_spent(measured, largest_load=1100 * 1.12, ranks=256) == 97
    # Only one that was made without weights is blamed for the imbalance that it starts with.
    assert steps_until_spent(Balance(weighted=True), largest_load=1500) is None
    assert steps_until_spent(Balance(weighted=False), largest_load=1500) == 6
