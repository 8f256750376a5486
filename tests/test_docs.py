"""The examples, the notebooks and the manual's code give the right numbers, and the manual keeps up with the code.

Each number is compared with something that gpcalc's calculator had no part in: a stored value from the makers'
calculator, a formula in NumPy, ASE's neighbour list, or an experiment.
"""

import inspect
import json
import os
import re
import subprocess
import sys

import nbformat
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.io import read
from ase.lattice.hexagonal import Graphite
from ase.neighborlist import neighbor_list
from ase.optimize import BFGS, LBFGS
from ase.stress import voigt_6_to_full_3x3_strain
from nbclient import NotebookClient

from examples.transformer import Transformer
from gpcalc import Dynamics, GPCalculator
from gpcalc.catalogue.entries import ENTRIES
from gpcalc.cli.main import _parser
from gpcalc.parallel import Groups, build_graph, predict
from gpcalc.runs.integrators import INTEGRATORS
from tests.helpers import CHECKOUT, column_of_report, numbers_in, output_of, start_python
from tests.oracles import SHARED, makers_value, needs

SILICONS_NEIGHBOURS = 4 + 12 + 12  # within SevenNet-0's 5 Å. The next shell is at 5.43 Å.
EXAMPLES_THAT_RUN_ELSEWHERE = {
    "new_family": "models/test_families.py",
    "on_ray": "pool/launchers/test_ray.py",  # in a network namespace
    "train_transformer": "parallel/test_under_torchrun.py",
    "transformer": "test_testing.py",
    "water": "test_install.py",
}


def run_example(name, folder):
    """What the example prints when a user runs it in `folder`."""
    script = CHECKOUT / "examples" / f"{name}.py"
    run = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def test_every_example_and_notebook_has_a_test():
    for path in CHECKOUT.glob("examples/*.py"):
        if path.stem in EXAMPLES_THAT_RUN_ELSEWHERE:
            assert path.stem in (CHECKOUT / "tests" / EXAMPLES_THAT_RUN_ELSEWHERE[path.stem]).read_text()
        else:
            assert f"test_the_example_{path.stem}" in globals()
    for path in CHECKOUT.glob("notebooks/*.ipynb"):
        assert f"test_notebook_{path.stem.replace('-', '_')}" in globals()


@pytest.mark.slow
def test_the_example_npt(tmp_path):
    (volume,) = numbers_in(run_example("npt", tmp_path), r"(\S+) Å³ per atom")
    assert volume == pytest.approx(makers_value("npt, Å³ per atom"), abs=0.01)
    frames = read(tmp_path / "silicon-npt" / "trajectory.traj", ":")
    assert [atoms.info["step"] for atoms in frames] == [0, 20, 40, 60, 80, 100]


@pytest.mark.slow
def test_the_example_relax(tmp_path, pooled):
    """Graphite has a = 2.464 Å and c = 6.711 Å. At the printed cell, simple-dftd3's stress cancels the model's."""
    from dftd3.ase import DFTD3

    a, c = numbers_in(run_example("relax", tmp_path), r"[ac] = (\S+) Å")
    assert a == pytest.approx(2.464, abs=0.01) and c == pytest.approx(6.711, abs=0.2)
    atoms = Graphite("C", latticeconstant={"a": a, "c": c})
    dispersion = DFTD3(method="pbe", damping="d3bj").get_stress(atoms) / units.GPa
    total = pooled(workers=1, dtype="float64").get_stress(atoms) / units.GPa + dispersion
    assert dispersion[2] > 1
    assert abs(total[:2]).max() < 0.4  # rounding a to 0.001 Å leaves up to 0.25 GPa
    assert abs(total[2:]).max() < 0.1


@pytest.mark.slow
def test_the_example_neb(tmp_path):
    (barrier,) = numbers_in(run_example("neb", tmp_path), r"barrier: (\S+) eV")
    assert barrier == pytest.approx(makers_value("copper's vacancy barrier, eV"), abs=0.02)


@pytest.mark.slow
def test_the_example_phonons(tmp_path):
    """The optical mode is the makers' calculator's. At X, the diamond structure has three pairs of equal modes."""
    output = run_example("phonons", tmp_path)
    at_gamma, at_x = (numbers_in(line, r"-?\d+\.\d+") for line in output.splitlines()[-2:])
    optical = makers_value("silicon's optical mode, 1/cm") * 0.0299792458
    assert at_gamma == pytest.approx([0, 0, 0, optical, optical, optical], abs=0.03)
    assert at_x[::2] == pytest.approx(at_x[1::2], abs=0.002) and 3 < at_x[0] < at_x[2] < at_x[4] < optical
    assert "1 product in place of 750" in output and (tmp_path / "silicon-phonons.png").stat().st_size > 10_000


@pytest.mark.slow
def test_the_example_elastic(tmp_path, pooled):
    """Against the energies of strained cells whose atoms an optimiser has relaxed."""
    c11, c12, c44, clamped = numbers_in(run_example("elastic", tmp_path), r"(\S+) GPa")

    def stiffness(*strain):
        energies = []
        for size in (-2e-3, 0, 2e-3):
            atoms = bulk("Si", a=makers_value("silicon's lattice constant, Å"))
            atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(size * np.array(strain)), scale_atoms=True)
            atoms.calc = pooled(workers=1, dtype="float64")
            BFGS(atoms, logfile=None).run(fmax=1e-6)
            energies.append(atoms.get_potential_energy())
        return np.diff(energies, 2)[0] / 2e-3**2 / atoms.get_volume() / units.GPa

    expected = stiffness(1, 0, 0, 0, 0, 0), stiffness(1, -1, 0, 0, 0, 0), stiffness(0, 0, 0, 1, 0, 0)
    assert (c11, 2 * (c11 - c12), c44) == pytest.approx(expected, rel=0.02) and clamped > 1.2 * c44


@pytest.mark.slow
def test_the_example_deposition(tmp_path):
    output = run_example("deposition", tmp_path)
    assert re.findall(r"(\w+):", output) == ["AgCu27", "Ag2Cu27", "Ag3Cu27"]
    assert numbers_in(output, r": (\S+) eV") == pytest.approx(makers_value("deposition, eV"), abs=0.01)


def assert_reports_silicon(output, atoms, steps):
    assert f"steps {steps}," in output
    assert sum(column_of_report(output, "owned")) == atoms
    assert sum(column_of_report(output, "edges")) == pytest.approx(SILICONS_NEIGHBOURS * atoms, rel=1e-3)


@pytest.mark.slow
def test_the_example_large(tmp_path):
    """Moving each coordinate at random costs, on average, half the crystal's stiffness times the move's square."""
    assert_reports_silicon(run_example("large", tmp_path), atoms=8000, steps=3)
    atoms = read(tmp_path / "large.traj", 0)
    cost = atoms.get_potential_energy() / len(atoms) - makers_value("silicon, eV per atom")
    assert cost == pytest.approx(3 / 2 * makers_value("silicon's stiffness, eV/Å²") * 0.05**2, rel=0.05)


@pytest.mark.slow
def test_the_example_attached(tmp_path):
    assert_reports_silicon(run_example("attached", tmp_path), atoms=512, steps=11)


@pytest.mark.slow
def test_the_example_own_model(tmp_path):
    """The same weights in this process, with no pool and no fused kernel."""
    energy, largest_force = numbers_in(run_example("own_model", tmp_path), r"(\S+) eV")
    torch.manual_seed(0)
    model = Transformer().double()
    atoms = bulk("Cu", cubic=True).repeat(4)
    atoms.rattle(0.05, seed=0)
    options = {"cell": atoms.cell, "pbc": True, "dtype": torch.float64, "kernels": "plain"}
    with torch.no_grad():
        expected = predict(model, build_graph(Groups(), atoms.numbers, atoms.positions, model.cutoff, **options))
    assert energy == pytest.approx(expected.energy.item(), abs=3e-4)
    assert largest_force == pytest.approx(expected.forces.abs().max().item(), abs=1e-4) and largest_force > 0.01


def test_the_slurm_scripts_are_shell_and_give_the_command_options_that_it_has():
    for name in ("slurm_attach.sh", "slurm_ray.sh"):
        subprocess.run(["bash", "-n", CHECKOUT / "examples" / name], check=True)
    line = re.search(r'(?s) gpcalc (md .*) "\$@"', (CHECKOUT / "examples" / "slurm_attach.sh").read_text())[1]
    assert _parser().parse_args(line.replace("\\", "").split()).launcher == "attach"


def count_pictures(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.fixture
def run_notebook(tmp_path, monkeypatch):
    """`run_notebook(name, expression)` gives what the notebook prints, and the expression's value at its end.

    `smaller` maps pieces of its code to what takes their place, for a notebook that would take minutes.
    """
    monkeypatch.delenv("MPLBACKEND", raising=False)

    def run(name, expression="None", smaller=None):
        notebook = nbformat.read(CHECKOUT / "notebooks" / f"{name}.ipynb", as_version=4)
        committed = count_pictures(notebook)
        for old, new in (smaller or {}).items():
            (cell,) = (cell for cell in notebook.cells if cell.cell_type == "code" and old in cell.source)
            cell.source = cell.source.replace(old, new)
        notebook.cells.append(nbformat.v4.new_code_cell(f"import json\nprint(json.dumps({expression}))"))
        NotebookClient(notebook, timeout=1200).execute(cwd=str(tmp_path))
        assert count_pictures(notebook) == committed > 0
        *cells, last = notebook.cells
        printed = ""
        for cell in cells:
            for output in cell.get("outputs", ()):
                printed += output.get("text") or output.get("data", {}).get("text/plain", "") + "\n"
        return printed, json.loads("".join(output["text"] for output in last.outputs))

    return run


@pytest.mark.slow
def test_notebook_1_first_dynamics(run_notebook, tmp_path):
    """The thermostat holds 330 K, and neighbouring oxygen atoms are 2.8 Å apart, as in liquid water."""
    _, radial_distribution = run_notebook("1-first-dynamics", "(counts / ideal).tolist()")
    frames = read(tmp_path / "water-run" / "trajectory.traj", "25:")
    assert frames[-1].info["step"] == 500
    assert np.mean([atoms.get_temperature() for atoms in frames]) == pytest.approx(330, abs=20)
    radii = np.linspace(2, frames[0].cell.lengths().min() / 2, len(radial_distribution) + 1)
    assert radii[np.argmax(radial_distribution)] == pytest.approx(2.8, abs=0.15)

    # The integral of g(r) is the number of neighbours that ASE counts.
    oxygens = [atoms[atoms.numbers == 8] for atoms in frames]
    neighbours = np.mean([len(neighbor_list("i", atoms, radii[-1])) / len(atoms) for atoms in oxygens])
    density = (len(oxygens[0]) - 1) / oxygens[0].get_volume()
    assert density * np.dot(radial_distribution, 4 / 3 * np.pi * np.diff(radii**3)) == pytest.approx(neighbours)


@pytest.mark.slow
def test_notebook_2_how_atoms_are_split(run_notebook):
    """The ranks' edges add up to ASE's. Ghosts line the cuts, so traffic per atom falls with the slab's width."""
    expression = "[water(16, 16, 2).positions.tolist(), atoms.cell.tolist(), sizes, traffic]"
    printed, (positions, cell, sizes, traffic) = run_notebook("2-how-atoms-are-split", expression)
    edges = neighbor_list("i", Atoms(positions=positions, cell=cell, pbc=True), 5.0)
    assert column_of_report(printed, "owned") == [len(positions) / 4] * 4
    assert sum(column_of_report(printed, "edges")) == len(edges)
    exponent = np.polyfit(np.log(sizes), np.log(traffic), 1)[0]
    assert exponent == pytest.approx(-1 / 2, abs=0.1)


@pytest.mark.slow
def test_notebook_3_crystal_properties(run_notebook, monkeypatch):
    """SevenNet-0 against its makers' calculator. Nequix against PBE, on which it was trained: 5.47 Å and 503/cm."""
    monkeypatch.setenv("GPCALC_MODELS", str(needs(SHARED / "models")))
    printed, _ = run_notebook("3-crystal-properties")
    sevennets, nequixs = numbers_in(printed, r"a = (\S+) Å")
    assert sevennets == pytest.approx(makers_value("silicon's lattice constant, Å"), abs=0.002)
    assert nequixs == pytest.approx(5.47, rel=0.01)
    sevennets, nequixs = (numbers_in(line, r"(\d+)\.") for line in re.findall(r"\[(.*)\] cm⁻¹", printed))
    optical = makers_value("silicon's optical mode, 1/cm")
    assert sevennets == pytest.approx([0, 0, 0, optical, optical, optical], abs=2)
    assert nequixs == pytest.approx([0, 0, 0, 503, 503, 503], rel=0.1, abs=2)


def tight_binding_energies(atoms):
    """The fourth notebook's model of copper, in eV for each atom."""
    receivers, senders, distances = neighbor_list("ijd", atoms, 4.5)
    stretch = distances / 2.556 - 1
    fading = (1 - (distances / 4.5) ** 8) ** 3
    hopping = 1.498 * np.exp(-4.556 * stretch) * fading
    crowding = np.bincount(receivers, hopping)
    screening = ((crowding[senders] + crowding[receivers]) / 2 + 0.01) ** -0.5
    return np.bincount(receivers, 0.0855 * np.exp(-10.96 * stretch) * fading - hopping * screening)


@pytest.mark.slow
def test_notebook_4_your_own_model(run_notebook):
    printed, (positions, energies) = run_notebook("4-your-own-model", "[atoms.positions.tolist(), energies.tolist()]")
    assert energies == pytest.approx(tight_binding_energies(Atoms(positions=positions)), abs=1e-4)
    assert re.search(r"Forgetful fails 1 of .*\n- rank count: .* Did it forget an exchange\?", printed)


@pytest.mark.slow
def test_notebook_5_diffusion(run_notebook, tmp_path):
    """At toy size, the recorded curves are those of the trajectory. The committed run has reached both coefficients."""
    smaller = {"repeat(3)": "repeat(2)", "run(750)": "run(300)", "run(4000)": "run(1200)"}
    smaller["frame_interval=500"] = "frame_interval=20"
    expression = "[production.get_msd()['Li'][4], rdf.distances[rdf['Li', 'Cl'].argmax()]]"
    printed, (after_20_steps, nearest) = run_notebook("5-diffusion", expression, smaller)
    assert len(re.findall(r"(?m)^(Li|Cl): (D = |no coefficient: the run is too short)", printed)) == 2
    frames = read(tmp_path / "liquid" / "trajectory.traj", ":")
    assert np.mean([atoms.get_temperature() for atoms in frames]) == pytest.approx(1200, rel=0.15)
    lithium = np.array([atoms.positions[atoms.numbers == 3] - atoms.get_center_of_mass() for atoms in frames])
    moves = lithium[1::2] - lithium[:-1:2]  # the origins are 8 samples, or 40 steps, apart
    assert after_20_steps == pytest.approx((moves**2).sum(axis=2).mean(), rel=1e-6)
    bonds = np.concatenate([neighbor_list("d", atoms, {("Li", "Cl"): 3.0}) for atoms in frames])
    counts, edges = np.histogram(bonds, bins=12, range=(1.8, 3.0), weights=bonds**-2)
    assert nearest == pytest.approx(edges[counts.argmax()] + 0.05, abs=0.15)

    committed = (CHECKOUT / "notebooks" / "5-diffusion.ipynb").read_text()
    of_lithium, of_chlorine = (float(a + b) for a, b in re.findall(r": D = \((\S+) ± \S+\)(e\S+)", committed))
    assert of_lithium > of_chlorine > 1e-5


@pytest.mark.slow
def test_notebook_6_thermal_conductivity(run_notebook):
    """Argon's published conductivity is 3.4 in reduced units. The committed runs are five times as long as these."""
    pattern = r"In reduced units: (\S+) ± (\d\.\d+)"
    printed, kelvin = run_notebook("6-thermal-conductivity", "result.temperature", {"run(40_000)": "run(8000)"})
    assert kelvin == pytest.approx(1.35 * 119.8, rel=0.04)
    assert float(re.search(pattern, printed)[1]) == pytest.approx(3.4, rel=0.3)

    committed = (CHECKOUT / "notebooks" / "6-thermal-conductivity.ipynb").read_text("utf-8")
    value, error = map(float, re.search(pattern, committed).groups())
    assert abs(value - 3.4) < error < 0.4


@pytest.mark.slow
def test_notebook_7_student(run_notebook, monkeypatch):
    """Even at toy size, the molecules keep the bond length of the teacher's water. The committed student is good."""
    monkeypatch.setenv("PYTHONPATH", str(CHECKOUT), prepend=os.pathsep)
    count_work = "import pytest\nfrom tests.distillation.clock import WorkClock\nWorkClock(pytest.MonkeyPatch())\n"
    smaller = {
        "result = distil(": count_work + "result = distil(",
        "minutes=5": "minutes=0.8",
        "run(4000)": "run(500)",
        "run(40_000)": "run(1000)",
        "run(500)\n\n": "run(20)\n",
    }
    expression = "alone.get_rdf().distances[alone.get_rdf()['O', 'H'].argmax()]"
    printed, bond_length = run_notebook("7-student", expression, smaller)
    assert bond_length == pytest.approx(0.98, abs=0.041)
    (error,) = numbers_in(printed, r"force error: (\S+) meV")
    assert error < 200  # the forces are about 900 meV/Å

    committed = (CHECKOUT / "notebooks" / "7-student.ipynb").read_text("utf-8")
    assert "The student is good" in committed and numbers_in(committed, r"force error: (\d\S+) meV")[0] < 30


@pytest.mark.slow
def test_notebook_8_screening(run_notebook, pooled):
    """The ordered alloy of equal parts is the lowest, and ASE's optimiser finds the same formation energy for it."""
    printed, (formula, lowest) = run_notebook(
        "8-screening",
        "[relaxed[formation.argmin()].get_chemical_formula(empirical=True), formation.min()]",
        {"candidates(600)": "candidates(40)"},
    )
    assert formula == "AuCu" and "45 of 45 converged" in printed
    energies = {}
    for name in "Cu4", "Au4", "Cu2Au2":
        atoms = bulk("Cu", a=3.9, cubic=True)
        atoms.symbols = name
        atoms.calc = pooled(workers=1)
        LBFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.002)
        energies[name] = 1000 * atoms.get_potential_energy() / 4
    assert lowest == pytest.approx(energies["Cu2Au2"] - (energies["Cu4"] + energies["Au4"]) / 2, abs=0.1)


def run_the_first_code_on(page):
    """The numbers that the page's first block of Python prints."""
    code, *_ = re.findall(r"(?s)```python\n(.*?)```", (CHECKOUT / page).read_text())
    return numbers_in(output_of(start_python(code)), r"[-+]?\d[\d.]*(?:e[-+]?\d+)?")


@pytest.mark.slow
@pytest.mark.parametrize("page", ["README.md", "docs/index.md"])
def test_the_first_code_gives_the_energy_of_silicon(page):
    (energy,) = run_the_first_code_on(page)
    assert energy / (8 * 6**3) == pytest.approx(makers_value("silicon, eV per atom"), abs=1e-5)


@pytest.mark.slow
def test_the_code_on_lammps_gives_the_energy_of_silicon(needs_lammps, monkeypatch):
    monkeypatch.setenv("UCX_TLS", "self,sm")  # so that MPICH listens on no network
    (energy,) = run_the_first_code_on("docs/lammps.md")
    assert energy / (8 * 3**3) == pytest.approx(makers_value("silicon, eV per atom"), abs=1e-5)


@pytest.mark.slow
def test_the_code_on_dynamics_gives_the_bond_length_of_silicon():
    (distance,) = run_the_first_code_on("docs/dynamics.md")
    assert distance == pytest.approx(5.43 * np.sqrt(3) / 4, abs=0.04)


@pytest.mark.slow
def test_the_code_on_batches_relaxes_silicon_to_its_minimum():
    """The stored energy is at the measured lattice constant, which is within 1% of the model's."""
    diamond, face_centred, _ = run_the_first_code_on("docs/batches.md")
    assert -0.005 < diamond - makers_value("silicon, eV per atom") < 0 < face_centred - diamond


@pytest.mark.slow
def test_the_code_on_own_models_gives_the_stress_of_its_formula():
    def energy(strain):
        distances = neighbor_list("d", bulk("Cu", a=3.61 * (1 + strain)), 4.0)
        density = np.sum((1 - distances / 4.0) ** 3)
        return density * (density - 1)

    stress = (energy(1e-5) - energy(-1e-5)) / 2e-5 / (3 * bulk("Cu").get_volume())
    assert run_the_first_code_on("docs/own-models.md") == pytest.approx([stress] * 3 + [0] * 3, abs=1e-5)


@pytest.mark.slow
def test_the_code_on_the_toolkit_gives_the_loss_of_its_formula():
    """Two atoms, and so two edges of energy (4 - r)³ each, at r = 2.5. Each atom's label is a force of 1."""
    force = 2 * 3 * (4 - 2.5) ** 2
    assert run_the_first_code_on("docs/toolkit.md") == pytest.approx([2 * (force - 1) ** 2], rel=1e-6)


def test_the_manual_names_what_the_code_has_and_its_links_lead_somewhere():
    pages = {path: path.read_text() for path in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]}
    arguments = [name for name in inspect.signature(GPCalculator).parameters if name != "unknown"]
    for page, names in {
        "calculator": arguments,
        "dynamics": inspect.signature(Dynamics).parameters,
        "models": [e.name for e in ENTRIES],
        "command-line": INTEGRATORS,
    }.items():
        assert [name for name in names if f"`{name}`" not in pages[CHECKOUT / "docs" / f"{page}.md"]] == []
    for path, text in pages.items():
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            found = (path.parent / target).resolve() if target else path
            headings = re.findall(r"(?m)^#+ (.*)", pages.get(found, ""))
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            assert found.exists() and anchor in ["", *anchors], f"{path.name}: {target}#{anchor}"
