"""`Dynamics` behaves as ASE's integrators do, and honours or refuses whatever the user changes."""

import json

import ase.io
import numpy as np
import pytest
from ase import Atom, Atoms, units
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms, FixBondLength, FixCartesian, FixSubsetCom
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from numpy.testing import assert_allclose

from gpcalc import Dynamics, GPCalculator, GPCalcWarning, InputError, show_progress
from gpcalc.pool.jobs import advance
from tests.dynamics.systems import TIMESTEP, dynamics, fluid, motion
from tests.helpers import assert_same, copper, results, slow
from tests.toy_models import Toy, dense_toy_results


@pytest.fixture
def calc(pooled):
    return pooled(Toy, workers=1, dtype="float64")


@pytest.fixture
def requests(monkeypatch):
    """The last step of each request to advance."""
    last_steps = []
    real = advance.Advance
    monkeypatch.setattr(advance, "Advance", lambda step, *rest: last_steps.append(step) or real(step, *rest))
    return last_steps


def ours_and_ases(calc):
    return dynamics(fluid(calc), "nve"), VelocityVerlet(fluid(calc.share()), TIMESTEP)


def test_observers_are_called_when_ase_calls_them(calc):
    def calls_in(md):
        calls = []

        def note(name, scale=1):
            calls.append((name, md.nsteps, md.max_steps, round(scale * md.atoms.get_total_energy(), 8)))

        def swap():
            del md.observers[0]
            md.attach(note, 5, "late")

        md.attach(note, 3, "third", scale=2)
        md.attach(note, 0, "start")
        md.attach(note, -8, "once")
        md.attach(note, 5.5, "fraction")
        md.attach(swap, -13)
        md.run(7)
        calls += list(md.irun(2))
        md.step()
        md.run(14)
        md.nsteps = 0
        assert md.run(5.0)
        return [*calls, md.get_time()]

    ours, ases = ours_and_ases(calc)
    assert calls_in(ours) == calls_in(ases)


def test_the_ranks_stop_only_where_they_must(calc, requests, capsys):
    md = show_progress(dynamics(fluid(calc), "nve"))
    md.attach(lambda: None, interval=10)
    assert [md.nsteps for _ in md.stops(25, intervals=(0, 12))] == requests == [0, 10, 12, 20, 24, 25]
    last_line = capsys.readouterr().err.strip().splitlines()[-1]
    assert "Dynamics: 25/25" in last_line and f"{md.atoms.get_temperature():.0f} K" in last_line
    assert [md.nsteps for _ in md.stops(3, seconds=0)] == [25, 26, 27, 28]


def test_results_are_current_with_no_new_evaluation(pooled):
    atoms = fluid(pooled(Toy, workers=3, dtype="float64"))
    calc = atoms.calc
    md = dynamics(atoms, "npt")

    def check():
        steps = calc.report().steps
        assert_same(results(atoms, calc), dense_toy_results(atoms))
        assert calc.report().steps == steps

    def use_it_for_something_else():
        assert_same(results(copper(1), calc), dense_toy_results(copper(1)))

    for observer in (check, use_it_for_something_else, check, use_it_for_something_else):
        md.attach(observer, interval=10)
    md.run(10)
    check()
    drawn = calc._evaluation.layout  # by plot.domains
    assert (drawn.reference.positions == atoms.positions).all()
    assert abs(np.linalg.det(drawn.lattice.basis)) == pytest.approx(atoms.get_volume())


def test_a_step_job_does_not_trust_lists_that_dynamics_has_replaced(calc):
    atoms = copper(1)
    calc.get_forces(atoms)
    dynamics(fluid(calc.share()), "nve").run(2)
    atoms.rattle(0.001)
    assert_same(results(atoms, calc), dense_toy_results(atoms))


def test_the_report_counts_its_steps_rebuilds_and_times(calc):
    before = calc.report()
    atoms = fluid(calc)
    dynamics(atoms, "nve").run(30)
    after = calc.report()
    assert after.steps - before.steps == 31 and 3 < after.rebuilds - before.rebuilds < 20
    assert after.ranks[0].owned == len(atoms) and after.ranks[0].edges > len(atoms)
    assert after.ranks[0].seconds["neighbours"] > before.ranks[0].seconds["neighbours"] and after.step_seconds > 0


def deposit(md):
    md.atoms.append(Atom("N", position=md.atoms.positions[:2].mean(axis=0) + 1.1, momentum=[1, 0, 0]))


def fix_some(md):
    md.atoms.set_constraint(FixAtoms(range(10)))


CHANGES = {
    "momenta": lambda md: md.atoms.set_momenta(md.atoms.get_momenta() / 2),
    "no momenta": lambda md: md.atoms.set_momenta(None),
    "positions": lambda md: md.atoms.rattle(0.1),
    "cell": lambda md: md.atoms.set_cell(md.atoms.cell * 1.05),
    "pbc": lambda md: md.atoms.set_pbc([True, True, False]),
    "masses": lambda md: md.atoms.set_masses(np.full(len(md.atoms), 30)),
    "elements": lambda md: md.atoms.numbers.fill(7),
    "more atoms": deposit,
    "constraints": fix_some,
    "info": lambda md: md.atoms.info.update(charge=2),
    "time step": lambda md: setattr(md, "dt", units.fs),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_by_an_observer_or_between_runs_takes_effect(calc, change):
    ours, ases = ours_and_ases(calc)
    ours.attach(CHANGES[change], -2, ours)
    ours.run(4)
    ases.run(2)
    CHANGES[change](ases)
    ases.run(2)
    assert_allclose(motion(ours.atoms), motion(ases.atoms), rtol=0, atol=1e-10)
    assert ours.get_conserved_energy() == pytest.approx(ases.atoms.get_total_energy(), abs=1e-10)


def test_new_info_changes_the_results_even_if_no_step_is_made(calc):
    md = dynamics(fluid(calc), "nve")
    md.run(2)
    energy = md.atoms.get_potential_energy()
    md.atoms.info |= {"charge": 2, "unread": lambda: None}
    md.run(0)
    assert calc.results["energy"] == pytest.approx(energy + 2)


@pytest.mark.slow
def test_another_calculator_between_runs(pooled, calc):
    ours, ases = ours_and_ases(calc)
    for md in (ours, ases):
        md.run(10)
        md.atoms.calc = pooled(Toy, workers=3, dtype="float64")
        md.run(10)
        md.atoms.calc = GPCalculator(Toy(), workers=1, dtype="float64", skin=0.05)
        md.run(3)
        md.atoms.calc.set(dispersion="pbe")
        md.run(3)
        md.atoms.calc.close()
        md.run(3)
        md.atoms.calc.close()
    assert_allclose(motion(ours.atoms), motion(ases.atoms), rtol=0, atol=1e-10)


def test_ases_trajectory_and_log(calc, tmp_path):
    files = {"trajectory": tmp_path / "md.traj", "logfile": str(tmp_path / "md.log"), "loginterval": 2}
    with dynamics(fluid(calc), "langevin", seed=None, **files) as md:
        md.run(4)
    frames = ase.io.read(tmp_path / "md.traj", ":")
    assert len(frames) == len((tmp_path / "md.log").read_text().splitlines()) - 1 == 3
    assert_allclose(frames[-1].get_forces(), dense_toy_results(md.atoms)["forces"], atol=1e-10)
    description = json.loads(json.dumps(md.todict()))
    assert description["thermostat"] == md.thermostat == "langevin" and description["temperature_K"] == [900]

    again = dynamics(fluid(calc), "langevin", seed=description["seed"])
    again.run(4)
    assert (again.atoms.positions == md.atoms.positions).all()


@pytest.mark.parametrize("workers", [1, slow(3)])
def test_atoms_that_come_too_close_between_two_stops_are_warned_of_once(pooled, workers):
    atoms = Atoms("CsCs", [[0, 0, 0], [4, 0.5, 0]], velocities=[[0.5, 0, 0], [-0.5, 0, 0]])
    atoms.calc = pooled(Toy, workers=workers, dtype="float64")
    with pytest.warns(GPCalcWarning, match=r"atoms 0 \(Cs\) and 1 \(Cs\) are only") as caught:
        dynamics(atoms, "nve").run(50)
    assert len(caught) == 1 and atoms.get_distance(0, 1) > 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature_K": None}, "ensemble='nvt' needs temperature_K"),
        ({"ensemble": "NPT"}, "ensemble must be one of 'nve', 'nvt', 'npt', but is 'NPT'"),
        ({"ensemble": "nve"}, "holds no temperature"),
        ({"thermostat": "berendsen"}, "thermostat must be one of"),
        ({"ensemble": "npt", "thermostat": "bussi"}, 'thermostat needs ensemble="nvt"'),
        ({"pressure_GPa": 0}, 'need ensemble="npt"'),
        ({"anisotropic": True}, 'need ensemble="npt"'),
        ({"ensemble": "npt", "anisotropic": "no"}, "anisotropic must be True or False"),
        ({"ensemble": "npt", "pressure_GPa": np.nan}, "pressure_GPa must be a finite number"),
        ({"temperature_K": []}, "temperature_K must be a finite number or a sequence"),
        ({"temperature_K": "300"}, "temperature_K must be a finite number or a sequence"),
        ({"temperature_K": [300, -1]}, "must not be negative"),
        ({"temperature_K": [300, 0], "thermostat": "bussi"}, "only the Langevin thermostat can hold 0 K"),
        ({"timestep": 0}, "timestep must be a number above 0"),
        ({"damping": np.inf}, "damping must be a number above 0"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"msd_interval": 0.5}, "msd_interval must be a whole number"),
        ({"rdf_cutoff": 5}, "rdf_cutoff needs an rdf_interval"),
        ({"rdf_interval": 1, "rdf_cutoff": 31}, "at most 30 Å"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        Dynamics(fluid(None), **{"timestep": TIMESTEP, "temperature_K": 300} | arguments)


class Biased(GPCalculator):
    def calculate(self, *arguments):
        super().calculate(*arguments)
        self.results["forces"] += 1


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (lambda atoms: atoms.set_constraint(FixBondLength(0, 1)), "nve", "not FixBondLengths. Use one of ASE's"),
        (lambda atoms: atoms.set_constraint(FixSubsetCom([0, 1])), "nve", "not FixSubsetCom"),
        (lambda atoms: atoms.set_constraint(FixCartesian([0])), "npt", "cannot keep to FixCartesian"),
        (lambda atoms: atoms.set_constraint(FixAtoms([99])), "nve", "FixAtoms names an atom that does not exist"),
        (lambda atoms: atoms.set_constraint(FixAtoms(range(36))), "nose-hoover", "nothing free to move"),
        (lambda atoms: atoms.set_pbc([True, True, False]), "npt", "periodic in all directions"),
        (lambda atoms: atoms.arrays["masses"].put(3, 0), "nve", "the mass of atom 3 is not a number above 0"),
        (lambda atoms: atoms.arrays["momenta"].put(7, np.nan), "nve", "the momentum of atom 2 is NaN"),
        (lambda atoms: atoms.positions.put(7, np.inf), "nve", "the position of atom 2 is NaN"),
        (lambda atoms: atoms.__delitem__(slice(None)), "nve", "at least one atom"),
        (lambda atoms: setattr(atoms, "calc", EMT()), "nve", "needs a GPCalculator as atoms.calc, but that is a EMT"),
        (lambda atoms: setattr(atoms, "calc", Biased(Toy())), "nve", "Biased has its own calculate"),
    ],
)
def test_bad_atoms_at_the_start_and_between_runs(calc, spoil, name, message):
    md = dynamics(fluid(calc), name)
    md.run(1)
    spoil(md.atoms)
    with pytest.raises(InputError, match=message):
        md.run(1)
    with pytest.raises(InputError, match=message):
        dynamics(md.atoms, name)
    assert md.nsteps == 1


@pytest.mark.parametrize(
    ("spoil", "name", "message"),
    [
        (lambda atoms: atoms.numbers.put(4, 95), "nve", r"does not know the element Am \(atom 4\)"),
        (lambda atoms: atoms.set_cell(atoms.cell / 10, scale_atoms=True), "nve", "are the units Å rather than nm"),
        (lambda atoms: atoms.positions.put(range(3), atoms.positions[1]), "nve", "atoms 0 and 1 are at the same point"),
        (lambda atoms: atoms.set_momenta(None), "bussi", "the atoms are at rest"),
        (lambda atoms: setattr(atoms, "calc", None), "nve", "needs a GPCalculator"),
    ],
)
def test_what_only_a_run_can_refuse_leaves_everything_usable(calc, spoil, name, message):
    atoms = fluid(calc)
    md = dynamics(atoms, name)
    spoil(atoms)
    with pytest.raises(InputError, match=message):
        md.run(1)
    good = fluid(calc)
    atoms.arrays, atoms.cell, atoms.calc = good.arrays, good.cell, calc
    md.run(1)
    assert_allclose(atoms.get_forces(), dense_toy_results(atoms)["forces"], atol=1e-10)


def test_other_refusals(calc):
    with pytest.raises(InputError, match="takes ASE's Atoms, not a FrechetCellFilter"):
        dynamics(FrechetCellFilter(fluid(calc)), "nve")
    with pytest.raises(InputError, match="need a density"):
        dynamics(Atoms("H"), "nve", rdf_interval=1)
    with pytest.raises(InputError, match="steps must be a whole number"):
        dynamics(fluid(calc), "nve").run(-1)
    with pytest.raises(InputError, match="a ramp needs ramp_steps"):
        dynamics(fluid(calc), "langevin", temperature_K=[1, 2]).step()
