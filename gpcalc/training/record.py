"""What a trained model's file says about its making."""

import json
from pathlib import Path
from typing import Any

from gpcalc.catalogue.entries import ENTRIES, Entry
from gpcalc.catalogue.source import ModelSource


def base_entry(source: ModelSource) -> Entry | None:
    """Return the named model that the base is, or descends from. A file is also known by its checksum."""
    return source.entry or next((entry for entry in ENTRIES if entry.sha256 == source.sha256), None)


def details_of(source: ModelSource, facts: dict[str, Any]) -> dict[str, str]:
    """Return the metadata. The licence of the base model holds for what is made of it."""
    entry = base_entry(source)
    name = Path(source.name).name  # the user's folders are nobody else's business
    licence = source.details.get("licence", f"that of {name}, which gpcalc does not know")
    if entry is not None:
        licence = entry.licence.restriction or entry.licence.name
        facts = facts | {"citation_of_base": entry.citation}
    return {"base_model": name, "base_sha256": source.sha256, "licence": licence, "training": json.dumps(facts)}
