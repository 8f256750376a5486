"""docs/api.md lists exactly the public names."""

import importlib
import re

from tests.helpers import CHECKOUT
from tests.released import surface

PAGE = (CHECKOUT / "docs" / "api.md").read_text()


def listed_names():
    return re.findall(r"(?m)^::: (\S+)$", PAGE)


def listed_members():
    """The members of each class for which the page chooses them. Of any other class it shows them all."""
    members = {}
    for name, options in re.findall(r"(?m)^::: (\S+)\n((?:    .*\n)+)", PAGE):
        if chosen := re.search(r"members: \[([^\]]*)\]", options):
            members[name] = re.findall(r"\w+", chosen[1])
    return members


def test_the_page_lists_every_public_name_once_and_no_other():
    public = set()
    for module in ("gpcalc", "gpcalc.nn", "gpcalc.parallel"):
        public.update(f"{module}.{name}" for name in importlib.import_module(module).__all__)
    for module, names in surface.FUNCTIONS_AND_CLASSES.items():
        public.update(f"{module}.{name}" for name in names.split())
    assert sorted(listed_names()) == sorted(public)


def test_the_page_hides_no_public_method():
    members = listed_members()
    assert "share" in members["gpcalc.GPCalculator"]
    for dotted_name in surface.callables():
        owner, _, method = dotted_name.rpartition(".")
        if owner in members:
            assert method in members[owner], dotted_name
