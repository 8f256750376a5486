"""What training changes in a Nequix file."""

from typing import Any

from torch import Tensor


def nequix_parameters(contents: dict[str, Any]) -> dict[str, Tensor]:
    """All arrays but the first, which holds the energies of lone atoms. They have no names but their places."""
    return {f"array {index}": values for index, values in enumerate(contents["arrays"]) if index and values.ndim}


def shift_nequix(contents: dict[str, Any], head: str | None, changes: Tensor) -> None:
    contents["arrays"][0] = contents["arrays"][0].double() + changes[sorted(contents["config"]["atomic_numbers"])]
