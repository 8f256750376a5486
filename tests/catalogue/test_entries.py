"""The catalogue's entries."""

from gpcalc.catalogue.entries import ENTRIES
from tests.helpers import CHECKOUT


def test_entries_are_distinct_and_documented():
    names = [name for entry in ENTRIES for name in (entry.name, *entry.aliases)]
    assert len(set(names)) == len(names) and len({entry.filename for entry in ENTRIES}) == len(ENTRIES)
    page = (CHECKOUT / "docs" / "models.md").read_text()
    assert [entry.name for entry in ENTRIES if f"`{entry.name}`" not in page] == []
