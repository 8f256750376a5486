"""What a trained model's file says about its making."""

import json
from pathlib import Path
from typing import Any

from gpcalc.catalogue.entries import ENTRIES, Entry
from gpcalc.catalogue.source import ModelSource


def base_entry(source: ModelSource) -> Entry | None:
    """Return the named model that the base is, or descends from. A file is also known by its checksum."""
    return source.entry or next((entry for entry in ENTRIES if entry.sha256 == source.sha256), None)


def _licence_of(source: ModelSource) -> str:
    """The licence of a model holds for what is made of it."""
    entry = base_entry(source)
    if entry is not None:
        return entry.licence.restriction or entry.licence.name
    return source.details.get("licence", f"that of {Path(source.name).name}, which gpcalc does not know")


def details_of(source: ModelSource, facts: dict[str, Any]) -> dict[str, str]:
    """Return the metadata of a fine-tuned model."""
    entry = base_entry(source)
    if entry is not None:
        facts = facts | {"citation_of_base": entry.citation}
    return {
        "base_model": Path(source.name).name,  # the user's folders are nobody else's business
        "base_sha256": source.sha256,
        "licence": _licence_of(source),
        "training": json.dumps(facts),
    }


def inheritance_of(teacher: ModelSource) -> tuple[str, str, list[str]]:
    """Return a student's origin, its licence, and what to cite. Of a committee, the strictest member is the origin."""
    members = teacher.members or [teacher]
    entries = [entry for entry in map(base_entry, members) if entry is not None]
    entries.sort(key=lambda entry: not entry.licence.restriction)
    licence = "; and ".join(dict.fromkeys(map(_licence_of, members)))
    return entries[0].name if entries else "", licence, list(dict.fromkeys(entry.citation for entry in entries))
