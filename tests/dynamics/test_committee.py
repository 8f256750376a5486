"""A committee's deviations during dynamics, against its members' own calculators."""

import ase.io
import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpcalc import CheckpointedRun, DeviationError, GPCalculator, InputError
from tests.dynamics.systems import dynamics, fluid, motion
from tests.toy_models import Repelling, Toy

STEPS = 30


@pytest.fixture(scope="module")
def committee():
    calc = GPCalculator([Toy(), Repelling()], workers=2, threads=1, dtype="float64")
    yield calc
    calc.close()


@pytest.fixture
def frames(committee, pooled):
    """Every step of a run, with each atom's deviation. For two members, that is half of their difference."""
    atoms = fluid(committee.share())
    members = [pooled(model, workers=1, dtype="float64") for model in (Toy, Repelling)]
    found = []
    for _ in dynamics(atoms, "langevin").irun(STEPS):
        found.append(atoms.copy())
        difference = members[0].get_forces(atoms) - members[1].get_forces(atoms)
        found[-1].arrays["deviation"] = np.linalg.norm(difference, axis=1) / 2
    return found


def largest_of(frames):
    return np.array([atoms.arrays["deviation"].max() for atoms in frames])


def test_every_step_is_recorded_and_the_uncertain_ones_are_saved(committee, frames, tmp_path):
    largest = largest_of(frames)
    limit = np.sort(largest)[10:12].mean()
    atoms = fluid(committee.share())
    files = {"uncertain_frames": tmp_path / "unsure.xyz", "logfile": tmp_path / "log"}
    md = dynamics(atoms, "langevin", save_above=limit, save_interval=3, loginterval=10, **files)
    md.run(STEPS)
    assert np.array_equal(motion(atoms), motion(frames[-1]))
    assert md.get_force_deviations().steps.tolist() == list(range(STEPS + 1))
    assert_allclose(md.get_force_deviations().largest, largest, atol=1e-10)
    assert_allclose(np.loadtxt(tmp_path / "log", skiprows=1)[:, -1], largest[::10], atol=1e-4)

    due = []
    for step in np.flatnonzero(largest > limit):
        due += [step] if not due or step >= due[-1] + 3 else []
    saved = ase.io.read(tmp_path / "unsure.xyz", ":")
    assert [frame.info["step"] for frame in saved] == due and len(due) > 3
    for frame, step in zip(saved, due, strict=True):
        assert frame.calc is None and abs(frame.positions - frames[step].positions).max() < 1e-7
        assert_allclose(frame.arrays["force_deviation"], frames[step].arrays["deviation"], atol=1e-7)


def test_a_run_stops_at_the_first_step_above_the_limit_and_may_go_on(committee, frames):
    largest = largest_of(frames)
    limit = np.sort(largest)[-3:-1].mean()
    atoms = fluid(committee.share())
    md = dynamics(atoms, "langevin", stop_above=limit)
    for step in np.flatnonzero(largest > limit):
        with pytest.raises(DeviationError, match=f"step {step}, .* atom {frames[step].arrays['deviation'].argmax()} "):
            md.run(STEPS - md.nsteps)
        assert md.nsteps == step > 0 and np.array_equal(motion(atoms), motion(frames[step]))
        assert not atoms.calc.calculation_required(atoms, ["forces_var"])
    md.run(STEPS - md.nsteps)
    assert np.array_equal(motion(atoms), motion(frames[-1]))


def test_a_resume_keeps_the_record_and_saves_no_frame_twice(committee, tmp_path):
    def run(folder, steps, resume=False):
        md = dynamics(fluid(committee.share()), "langevin", save_above=1e-3, uncertain_frames=f"{folder}.xyz")
        CheckpointedRun(md, folder, resume=resume).run(steps)
        return md.get_force_deviations().largest

    whole = run(tmp_path / "whole", STEPS)
    run(tmp_path / "cut", 13)
    checkpoint = (tmp_path / "cut" / "checkpoint.npz").read_bytes()
    run(tmp_path / "cut", 25, resume=True)
    (tmp_path / "cut" / "checkpoint.npz").write_bytes(checkpoint)  # as if that job had been killed
    assert np.array_equal(run(tmp_path / "cut", STEPS, resume=True), whole)
    assert (tmp_path / "cut.xyz").read_text() == (tmp_path / "whole.xyz").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"stop_above": 1.0}, "need a committee"),
        ({"save_above": 1.0}, "need each other"),
        ({"save_above": 1.0, "uncertain_frames": "frames.traj"}, "must be a .xyz"),
        ({"stop_above": 0}, "stop_above must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        dynamics(fluid(GPCalculator(Toy())), "nve", **arguments)
