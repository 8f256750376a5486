"""fairchem's table of the energies of isolated atoms, which stands in for networks that were never trained on one.

It is a YAML file with one entry for each data set, such as `omat_elem_refs`. That is a list by atomic number, or a
mapping from atomic number to charge to energy. Here it becomes {data set: {atomic number: {charge or None: eV}}}.
"""

from pathlib import Path

from gpcalc.errors import ModelError

KEY = "isolated_atoms"  # of the table in a checkpoint's contents
FILE_NAME = "iso_atom_elem_refs.yaml"

Table = dict[str, dict[int, dict[int | None, float]]]


def table_beside(checkpoint: Path) -> Path:
    """Where a checkpoint's table lies, if it has one. It has its own name, lest a fine-tune take another's."""
    return checkpoint.with_suffix(f".{FILE_NAME}")


def parse_table(text: bytes) -> Table:
    """Raise a `ModelError` if the text is no such table."""
    import yaml  # slow to import, and seldom needed

    try:
        return {name.removesuffix("_elem_refs"): _by_number(entry) for name, entry in yaml.safe_load(text).items()}
    except (yaml.YAMLError, AttributeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise ModelError(f"its {FILE_NAME} is not a table of isolated atoms' energies ({cause:.200})") from error


def _by_number(entry: dict | list) -> dict[int, dict[int | None, float]]:
    rows = enumerate(entry) if isinstance(entry, list) else entry.items()
    return {int(number): _by_charge(row) for number, row in rows}


def _by_charge(row: dict | float | None) -> dict[int | None, float]:
    if isinstance(row, dict):
        return {int(charge): float(energy) for charge, energy in row.items() if energy is not None}
    return {} if row is None else {None: float(row)}
