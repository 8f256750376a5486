"""Multiple time steps follow the textbook's RESPA, and keep the teacher's results and distribution."""

import signal

import numpy as np
import pytest
from ase import Atoms, units
from ase.constraints import FixAtoms, FixCom
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from benchmarks.structures import heat, water
from gpcalc import Dynamics, ExplosionError, GPCalculator, GPCalcWarning, InputError
from tests.backends.gpu.steps import path_of
from tests.dynamics.systems import ENSEMBLES, TIMESTEP, assert_same_state, dynamics, fluid, motion
from tests.dynamics.test_same_bits import prepared, resumed
from tests.helpers import assert_same, results, slow
from tests.toy_models import Repelling, Scripted, Springs, Toy

pytestmark = pytest.mark.filterwarnings("ignore:from step .* drifts")
POOR = {"inner": Repelling(), "inner_steps": 3}


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_with_the_teacher_as_its_student_it_is_verlet_at_the_inner_step(pooled, workers):
    calc = pooled(Toy, workers=workers, dtype="float64")
    atoms, expected = fluid(calc), fluid(calc.share())
    for own in (atoms, expected):
        own.set_constraint(FixAtoms([3, 4]))
    rebuilds = calc.report().rebuilds
    Dynamics(atoms, TIMESTEP, ensemble="nve", inner=Toy(), inner_steps=4).run(25)
    assert calc.report().rebuilds > rebuilds + 2
    VelocityVerlet(expected, TIMESTEP / 4).run(100)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-8)


@pytest.mark.slow
def test_the_same_holds_with_a_fixed_centre_beside_fixed_atoms(pooled):
    calc = pooled(Toy, workers=3, dtype="float64")
    atoms, expected = fluid(calc), fluid(calc)
    for own in (atoms, expected):
        own.set_constraint([FixAtoms([3, 4]), FixCom()])
    Dynamics(atoms, TIMESTEP, ensemble="nve", inner=Toy(), inner_steps=4).run(25)
    Dynamics(expected, TIMESTEP / 4, ensemble="nve").run(100)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["sevennet", "uma"])
def test_the_same_holds_on_fused_kernels_with_heads_experts_and_dispersion(uma_models, model):
    path, head = (uma_models / "uma-1.2.pt", "omol") if model == "uma" else (path_of(model), None)
    with GPCalculator(path, head=head, workers=2, threads=1, dtype="float64", dispersion="pbe") as calc:
        atoms, expected = (heat(water(2), 600) for _ in range(2))
        for own in (atoms, expected):
            own.info = {"charge": 1, "spin": 2}
            own.calc = calc
        Dynamics(atoms, 0.75 * units.fs, ensemble="nve", inner=calc, inner_steps=3).run(4)
        VelocityVerlet(expected, 0.25 * units.fs).run(12)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-8)


@pytest.mark.parametrize(("workers", "cutoff"), [(1, 2.9), slow(3, 2.9), slow(3, 4.4)])
def test_it_follows_the_textbook_and_shows_the_teachers_results(pooled, workers, cutoff):
    teacher = pooled(Toy, workers=workers, dtype="float64")
    atoms, expected = fluid(teacher.share()), fluid(None)
    md = Dynamics(atoms, TIMESTEP, ensemble="nve", inner=Repelling(cutoff), inner_steps=3)
    md.run(20)

    with GPCalculator(Repelling(cutoff), workers=1, dtype="float64") as student:

        def kick(forces, time):
            expected.set_momenta(expected.get_momenta() + time * forces)

        differences = [teacher.get_forces(expected) - student.get_forces(expected)]
        for _ in range(20):
            kick(differences[-1], TIMESTEP / 2)
            for _ in range(3):
                kick(student.get_forces(expected), TIMESTEP / 6)
                expected.positions += TIMESTEP / 3 * expected.get_velocities()
                kick(student.get_forces(expected), TIMESTEP / 6)
            differences.append(teacher.get_forces(expected) - student.get_forces(expected))
            kick(differences[-1], TIMESTEP / 2)
    assert_allclose(motion(atoms), motion(expected), rtol=0, atol=1e-9)

    evaluations = teacher.report().steps
    shown = results(atoms, atoms.calc)
    assert teacher.report().steps == evaluations
    assert_same(shown, results(expected, teacher), tolerance=1e-8)
    found = md.get_force_differences()
    assert found.steps.tolist() == list(range(21))
    assert_allclose(found.rms, np.sqrt(np.square(differences).mean(axis=(1, 2))), atol=1e-8)
    assert_allclose(found.largest, np.linalg.norm(differences, axis=2).max(axis=1), atol=1e-8)
    assert found.conserved_energies[-1] == pytest.approx(atoms.get_total_energy(), abs=1e-9)


@pytest.mark.parametrize("name", ["npt-anisotropic", *(slow(name) for name in ENSEMBLES if name != "npt-anisotropic")])
def test_the_error_of_the_conserved_energy_falls_with_the_square_of_the_step(pooled, name):
    errors = []
    for parts in (2, 4):
        atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
        atoms.set_constraint(FixCom())
        md = dynamics(atoms, name, **POOR)
        md.dt = TIMESTEP / parts
        md.run(20 * parts)
        errors.append(np.ptp(md.get_force_differences().conserved_energies))
    assert errors[0] > 2.8 * errors[1] > 0


def test_a_poor_student_leaves_the_teachers_distribution(pooled):
    """A bond's length r has the density r² exp(-U / kT). The student's bonds are a fifth too short, and too soft."""
    centres = 7.0 * np.indices((7, 7, 6)).reshape(3, -1).T
    atoms = Atoms(np.full(2 * len(centres), 8), np.repeat(centres, 2, axis=0))
    atoms.positions[::2, 0] += 1.2
    atoms.calc = pooled(Springs, workers=1, dtype="float64")
    student = {"inner": Springs(stiffness=3.5, length=0.95), "inner_steps": 2}
    md = Dynamics(heat(atoms, 600), 4 * units.fs, temperature_K=600, damping=30 * units.fs, seed=0, **student)
    md.run(50)
    lengths = []
    md.attach(lambda: lengths.extend(np.linalg.norm(atoms.positions[::2] - atoms.positions[1::2], axis=1)), 10)
    md.run(300)

    grid = np.linspace(0.5, 2, 1000)
    density = grid**2 * np.exp(-5.0 / 2 * (grid - 1.2) ** 2 / (600 * units.kB))
    mean = np.average(grid, weights=density)
    assert np.mean(lengths) == pytest.approx(mean, abs=0.004)
    assert np.var(lengths) == pytest.approx(np.average((grid - mean) ** 2, weights=density), rel=0.06)


@pytest.mark.parametrize(("name", "workers"), [("langevin", 1), slow("npt-anisotropic", 3), slow("bussi", 3)])
def test_stops_and_resumes_change_nothing(pooled, name, workers):
    calc = pooled(Toy, workers=workers, dtype="float64")
    unbroken = prepared(calc, name, **POOR)
    unbroken.run(60)
    md = prepared(calc, name, difference_limit=1e-3, **POOR)  # whose alarms end requests too
    md.attach(lambda: calc.get_forces(water(2)), interval=11)
    with pytest.warns(GPCalcWarning, match="out of its range"):
        md.run(17)
    while md.nsteps < 60:
        md = resumed(md, calc, name, seed=None, **POOR)
        md.run(min(9, 60 - md.nsteps))
    assert_same_state(md, unbroken)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:atoms .* apart")
def test_a_rank_that_is_lost_in_an_inner_step_changes_nothing(pooled, tmp_path):
    runs = []
    for folder, actions in (("calm", {}), ("killed", {50: ("signal", 0, signal.SIGKILL)})):
        atoms = fluid(pooled(Springs, workers=2, dtype="float64"))
        (tmp_path / folder).mkdir()
        atoms.info["script"] = (str(tmp_path / folder), actions)
        runs.append(dynamics(atoms, "langevin", inner=Scripted(), inner_steps=3))
        runs[-1].run(10)
    runs[0].run(20)
    with pytest.warns(GPCalcWarning, match="The pool was replaced"):
        runs[1].run(20)
    assert_same_state(*runs)


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_an_inner_model_that_fails_is_named(pooled, tmp_path, workers):
    atoms = fluid(pooled(Toy, workers=workers, dtype="float64"))
    atoms.info["script"] = (str(tmp_path), {6: ("throw",)})  # the second of the second step's three evaluations
    md = dynamics(atoms, "nve", inner=Scripted(), inner_steps=3)
    with pytest.raises(ExplosionError, match=r"at step 2: under the inner model, atoms? \d+.* would move"):
        md.run(5)
    assert md.nsteps == 1 and md.run(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inner_steps": 4}, "inner_steps needs an inner model"),
        ({"inner": Toy()}, "inner_steps must be given"),
        ({"inner": Toy(), "inner_steps": 0}, "from 1 to 1,000"),
        ({"inner": Toy(), "inner_steps": 2.5}, "whole number"),
        ({"inner": 3, "inner_steps": 2}, "model must be a name"),
        ({"check_interval": 5, **POOR}, "atoms.calc is the teacher"),
        ({"teacher": Toy()}, "needs a check_interval"),
        ({"check_interval": 5}, "checks need a teacher"),
        ({"failed_frames": "failed.xyz"}, "need an inner model"),
        ({"failed_frames": "failed.traj", **POOR}, "extended XYZ"),
        ({"difference_limit": -1, **POOR}, "above 0"),
    ],
)
def test_bad_arguments(pooled, arguments, message):
    with pytest.raises(InputError, match=message):
        dynamics(fluid(pooled(Toy, workers=1, dtype="float64")), "nve", **arguments)


def test_an_element_that_the_student_lacks_is_refused(pooled):
    atoms = fluid(pooled(Toy, workers=1, dtype="float64"))
    atoms.numbers[7] = 7
    with pytest.raises(InputError, match=r"Repelling does not know the element N \(atom 7\)"):
        dynamics(atoms, "nve", **POOR).run(1)
    assert dynamics(atoms, "nve").run(1)
