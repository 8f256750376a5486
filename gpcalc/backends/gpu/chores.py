"""The chores on a GPU."""

from collections.abc import Hashable
from typing import Any

from gpcalc.backends import chores
from gpcalc.backends.plan import Action, Tile


def chore_action(phase: str, chore: chores.Chore, constants: tuple[Hashable, ...], arrays: dict[str, Any]) -> Action:
    def run(tile: Tile, **tensors: Any) -> None:
        chore(tile, *constants, **tensors)

    return Action(phase, run, arrays)
