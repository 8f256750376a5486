"""The stored references are what the makers' code gives today. `.ci/run --oracles` runs these tests."""

import json
import os

import pytest
from ase.io import read
from numpy.testing import assert_allclose

from tests.references.recipes import RECIPES, make

pytestmark = [pytest.mark.oracles, pytest.mark.timeout(1500)]


def stored_numbers(path):
    """Every number in a file of results, by a name that says where it stands."""
    if path.suffix == ".json":
        return json.loads(path.read_text("utf-8"))
    numbers = {}
    for index, atoms in enumerate(read(path, ":")):
        values = {"numbers": atoms.numbers, "positions": atoms.positions, "cell": atoms.cell.array, "pbc": atoms.pbc}
        values |= {name: value for name, value in atoms.info.items() if name != "name"}
        if atoms.calc:
            values |= atoms.calc.results
        numbers |= {f"{name} of frame {index}": value for name, value in values.items()}
    return numbers


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_stored_references_are_what_the_makers_give(tmp_path, recipe):
    """Checkpoints differ in their bytes from run to run. Equal results show that they hold the same networks."""
    for variable in (recipe.python, recipe.packages):
        if variable and variable not in os.environ:
            pytest.skip(f"{variable} is not set")
    make(recipe, tmp_path)
    stored_files = recipe.stored_files()
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(path.name for path in stored_files)
    results = [path for path in stored_files if path.suffix != ".xz"]
    assert results
    for path in results:
        stored = stored_numbers(path)
        fresh = stored_numbers(tmp_path / path.name)
        assert stored.keys() == fresh.keys()
        for name, value in fresh.items():
            assert_allclose(
                stored[name], value, rtol=recipe.tolerance, atol=recipe.tolerance, err_msg=f"{path.name}: {name}"
            )
