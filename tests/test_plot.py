"""Tables for notebooks, figures and the progress bar."""

import re
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pytest
from ase import units
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.md.verlet import VelocityVerlet
from ase.optimize import FIRE, LBFGS

from benchmarks.structures import heat, water
from gpcalc import CheckpointedRun, GPCalculator, InputError, plot, show_progress
from gpcalc.catalogue.source import resolve_model
from tests.helpers import copper
from tests.toy_models import Toy

matplotlib.use("agg")


def parsed(html):
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(html)
    return tags, "".join(texts)


def test_names_stay_text_in_html(tmp_path):
    path, head = tmp_path / "<img src=x onerror=alert(1)>$a$.pth", "<script>&amp;"
    path.write_bytes(resolve_model("sevennet-0").content)
    calc = GPCalculator(path, head=head)
    for html in (calc._repr_html_(), calc.report()._repr_html_()):
        tags, text = parsed(html)
        assert tags <= {"table", "caption", "tr", "th", "td", "span"} and path.name in text
    assert head in parsed(calc._repr_html_())[1]


def test_the_calculators_table(pooled):
    calc = pooled(workers=2, dtype="float32")
    calc.get_forces(water(4))
    text = parsed(calc._repr_html_())[1]
    assert all(part in text for part in ("sevennet-0", "MIT", "2 × 1 thread", "192 atoms", "ns/day"))
    assert repr(calc) == "GPCalculator(model='sevennet-0', workers=2, threads=1, dtype='float32')"


def test_domains_and_timings(pooled):
    calc = pooled(Toy, workers=3, dtype="float64")
    with pytest.raises(InputError, match="nothing to draw"):
        plot.domains(calc)
    calc.get_forces(water(12, 6, 1))
    for index, rank in enumerate(calc.report().ranks):
        _, ghosts, owned = plot.domains(calc, index).axes[1].collections
        assert (len(ghosts.get_offsets()), len(owned.get_offsets())) == (rank.ghosts, rank.owned)
    with pytest.raises(InputError, match="from 0 to 2"):
        plot.domains(calc, 3)
    drawn, report = sum(bar.get_width() for bar in plot.timings(calc).axes[0].patches), calc.report()
    assert drawn == pytest.approx(1e3 * sum(sum(rank.seconds.values()) for rank in report.ranks) / report.steps)


def warm_copper(**options):
    atoms = heat(copper(1), 300)
    atoms.calc = EMT()
    return VelocityVerlet(atoms, units.fs, **options)


def test_logs_of_a_run_and_of_ase(tmp_path):
    with warm_copper(logfile=str(tmp_path / "md.log")) as dynamics:
        CheckpointedRun(dynamics, tmp_path, log_interval=1).run(4)
    with (tmp_path / "log.csv").open("a") as file:
        file.write("5,0.0")
    ours, ases = plot.thermodynamics(tmp_path), plot.thermodynamics(tmp_path / "md.log")
    assert [axes.get_ylabel() for axes in ours.axes] == ["Temperature, K", "Energy, eV", "Pressure, GPa"]
    for figure in (ours, ases):
        times, temperatures = figure.axes[0].lines[0].get_data()
        assert list(times) == pytest.approx(np.arange(5) / 1000)
        assert temperatures[-1] == pytest.approx(dynamics.atoms.get_temperature(), abs=0.06)
    with pytest.raises(InputError, match="has no rows"):
        plot.thermodynamics(__file__)


def test_a_bar_for_each_run_of_dynamics(capsys, monkeypatch):
    dynamics = show_progress(warm_copper())
    monkeypatch.setattr("gpcalc.progress.time", type("Clock", (), {"perf_counter": lambda: 0.0432 * dynamics.nsteps}))
    dynamics.run(5)
    dynamics.run(3)
    assert re.search(r"(?s)5/5 \[.*K, 2 ns/day\].*8/8 \[.*K, 2 ns/day\]", "".join(capsys.readouterr()))


@pytest.mark.parametrize("kind", [LBFGS, FIRE])
def test_a_bar_for_an_optimiser(capsys, kind):
    atoms = warm_copper().atoms
    optimiser = show_progress(kind(FrechetCellFilter(atoms), logfile=None))
    assert optimiser.run(fmax=0.01)
    assert re.search(rf"{optimiser.nsteps}/{optimiser.nsteps} \[.*fmax 0\.00", "".join(capsys.readouterr()))
