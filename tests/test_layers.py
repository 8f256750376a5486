"""The folders keep to the design that docs/architecture.md describes."""

import ast
import functools

import pytest

from tests.helpers import CHECKOUT

PACKAGE = CHECKOUT / "gpcalc"

# From the top down. A layer may import only those below it.
LAYERS = [
    "__init__",
    "__main__",
    "cli",
    "coupling",
    "distillation",
    "training",
    "plot",
    "progress",
    "runs",
    "formats",
    "testing",
    "screening",
    "dynamics",
    "calculator",
    "pool",
    "rank",
    "protocol",
    "parallel",
    "models",
    "backends",
    "nn",
    "graph",
    "transport",
    "students",
    "kernels",
    "learning",
    "relaxation",
    "motion",
    "domain",
    "catalogue",
    "runtime",
    "errors",
]
KNOW_TORCH = {"rank", "parallel", "models", "backends", "nn", "graph", "transport"}


def module_name(path):
    return ".".join(path.relative_to(CHECKOUT).with_suffix("").parts)


@functools.cache
def imports():
    """(importing module, imported name) for every import in the package, wherever it stands in its file."""
    found = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    found.append((module_name(path), alias.name))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    found.append((module_name(path), f"{node.module}.{alias.name}"))
    return found


def is_in(module, package):
    return module == package or module.startswith(package + ".")


def importers_of(package):
    return {importer for importer, imported in imports() if is_in(imported, package)}


def layer(module):
    return module.split(".")[1]


def test_every_part_of_the_package_is_a_layer():
    assert {layer(module_name(path)) for path in PACKAGE.rglob("*.py")} == set(LAYERS)


def test_imports_point_down():
    own = [(importer, imported) for importer, imported in imports() if is_in(imported, "gpcalc")]
    assert own
    assert [pair for pair in own if LAYERS.index(layer(pair[0])) > LAYERS.index(layer(pair[1]))] == []


def test_only_the_ranks_layers_know_torch():
    in_the_makers_python = {"gpcalc.cli.check.script"}
    assert {layer(importer) for importer in importers_of("torch") - in_the_makers_python} == KNOW_TORCH
    for name in KNOW_TORCH:
        assert {layer(importer) for importer in importers_of(f"gpcalc.{name}")} <= KNOW_TORCH


@pytest.mark.parametrize(
    ("package", "must_not_import"),
    [
        ("pool", "rank"),
        ("rank", "pool"),
        ("rank.evaluator", "protocol"),
        ("rank.terms", "protocol"),
        ("nn", "kernels.cpu"),
        ("nn", "kernels.gpu"),
        ("backends.cpu", "backends.gpu"),
        ("backends.gpu", "backends.cpu"),
        ("kernels.ops", "kernels.cpu"),
        ("kernels.ops", "kernels.gpu"),
        ("kernels.cpu", "kernels.gpu"),
        ("kernels.gpu", "kernels.cpu"),
    ],
)
def test_what_must_stay_apart(package, must_not_import):
    assert any(is_in(importer, f"gpcalc.{package}") for importer, _ in imports())
    assert [name for name in importers_of(f"gpcalc.{must_not_import}") if is_in(name, f"gpcalc.{package}")] == []


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_the_back_end_is_chosen_in_one_place(backend):
    own = f"gpcalc.backends.{backend}", f"gpcalc.kernels.{backend}"
    outsiders = {name for package in own for name in importers_of(package) if not any(is_in(name, o) for o in own)}
    outsiders.discard("gpcalc.cli.doctor")  # it only prints the CPU's instruction set
    outsiders -= {"gpcalc.transport.link", "gpcalc.transport.post"}  # mailboxes are on the host, whatever the device
    assert outsiders == {"gpcalc.backends.choice"}


def file_names(folder):
    return {path.name for path in (PACKAGE / folder).glob("*.py")}


def test_the_back_ends_have_the_same_files():
    """Only threads need private sums, only the CPU trains and searches batches, and only a GPU is checked."""
    for_checks = {"selfcheck.py", "plain_formula.py"}
    only_on_the_cpu = {"private_sums.py", "training.py", "batch_search.py"}
    assert file_names("backends/cpu") - only_on_the_cpu == file_names("backends/gpu") - for_checks


def test_every_job_has_a_file_on_both_sides():
    assert len(file_names("pool/jobs")) > 1
    assert file_names("pool/jobs") == file_names("rank/jobs")


def test_the_tests_mirror_the_folders():
    """Three folders hold data or promises instead, and `calculator` is one file."""
    tests = CHECKOUT / "tests"
    folders = {path.parent.relative_to(tests) for path in tests.rglob("test_*.py")}
    strays = {str(folder) for folder in folders if not (PACKAGE / folder).is_dir()}
    assert strays <= {"calculator", "references", "released"}
