"""A run says when and where its student has gone wrong, and when its energy drifts."""

import re
import warnings

import numpy as np
import pytest
from ase import Atoms, units
from ase.io import read
from numpy.testing import assert_allclose, assert_array_equal

from gpcalc import Dynamics, GPCalcWarning, InputError
from tests.dynamics.systems import dynamics, fluid, motion
from tests.helpers import slow
from tests.toy_models import Springs, Toy


def dimers(calc):
    """Only the bond of atoms 4 and 5 vibrates. Its stretch is 0.25 Å · sin(t / 12.9 fs) under the stiffer model."""
    atoms = Atoms("O8", [(1.2 * (atom % 2), 8 * (atom // 2), 0) for atom in range(8)], calculator=calc)
    velocities = np.zeros((8, 3))
    velocities[[4, 5], 0] = np.array([-0.5, 0.5]) * 0.25 * np.sqrt(5 / 8)
    atoms.set_velocities(velocities)
    return atoms


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_the_first_step_beyond_the_limit_is_named_and_saved(pooled, tmp_path, workers):
    """The student's force is a fifth too small, so it differs by 0.2 eV/Å once the stretch is 0.2 Å: after 12 fs."""
    calc = pooled(Springs, workers=workers, dtype="float64")
    path = tmp_path / "new folder" / "failed.xyz"
    watching = {"difference_limit": 0.205, "failed_frames": path}
    md = Dynamics(dimers(calc), units.fs, ensemble="nve", inner=Springs(stiffness=4), inner_steps=2, **watching)
    with pytest.warns(GPCalcWarning) as caught:
        md.run(180)
    assert re.match(r"at step 13, .* at atom [45] \(O\), [45] \(O\): .* is 0\.21\d eV/Å", str(caught[0].message))

    frames = read(path, ":")
    assert len(caught) == 2 < len(frames) and "has now happened 2 times" in str(caught[1].message)
    assert frames[0].info["step"] == 13 and np.diff([frame.info["step"] for frame in frames]).min() >= 50
    assert (frames[0].info["labels"], frames[0].info["teacher"]) == ("model-labelled", "Springs")
    assert_allclose(frames[0].get_forces(), calc.get_forces(frames[0]), atol=1e-6)
    assert np.flatnonzero(frames[0].arrays["force_difference"] > 0.205).tolist() == [4, 5]


def test_a_student_alone_is_checked_every_so_many_steps_and_moves_as_unchecked(pooled, tmp_path):
    student, teacher = (pooled(model, workers=1, dtype="float64") for model in (Toy, Springs))
    watching = {"difference_limit": 0.01, "failed_frames": tmp_path / "failed.xyz"}
    md = dynamics(fluid(student), "langevin", teacher=teacher, check_interval=7, **watching)
    with pytest.warns(GPCalcWarning, match="at step 0, the student is out of its range"):
        md.run(10)
    md.run(11)
    found = md.get_force_differences()
    assert found.steps.tolist() == [0, 7, 14, 21]
    differences = teacher.get_forces(md.atoms) - md.atoms.get_forces()
    assert found.largest[-1] == pytest.approx(np.linalg.norm(differences, axis=1).max())
    saved = read(tmp_path / "failed.xyz")
    assert_allclose(saved.get_forces(), teacher.get_forces(saved), atol=1e-6)

    unchecked = dynamics(fluid(student), "langevin")
    unchecked.run(21)
    assert_array_equal(motion(md.atoms), motion(unchecked.atoms))
    with pytest.raises(InputError, match="no forces have been compared"):
        unchecked.get_force_differences()


def test_an_outer_step_of_half_the_period_resonates_and_is_warned_of(pooled):
    half_period = np.pi * np.sqrt(8 / 4.9)
    atoms = dimers(pooled(Springs, workers=1, dtype="float64"))
    md = Dynamics(atoms, 0.995 * half_period, ensemble="nve", inner=Springs(stiffness=4.9), inner_steps=12)
    with pytest.warns(GPCalcWarning, match=r"from step 0 to \d+, the conserved energy drifts by"):
        md.run(30)


def test_a_sound_run_that_the_user_heats_is_not_warned_of(pooled):
    atoms = dimers(pooled(Springs, workers=1, dtype="float64"))
    md = Dynamics(atoms, 6 * units.fs, ensemble="nve", inner=Springs(stiffness=4.9), inner_steps=3)
    with warnings.catch_warnings(action="error"):
        md.run(20)
        atoms.set_velocities(2 * atoms.get_velocities())
        md.run(180)
    assert np.ptp(md.get_force_differences().conserved_energies) > 0.2
