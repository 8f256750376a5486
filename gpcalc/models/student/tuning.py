"""What training changes in a student."""

from typing import Any

from torch import Tensor


def student_parameters(contents: dict[str, Any]) -> dict[str, Tensor]:
    return contents["weights"]


def shift_student(contents: dict[str, Any], head: str | None, changes: Tensor) -> None:
    contents["shifts"] = contents["shifts"] + changes[list(contents["design"]["elements"])]
