"""Lay out arrays in one block of memory, so that those which are never in use together share their space."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(slots=True, eq=False)
class Use:
    """When an array is in use, as the numbers of a first and a last step, and where it then lies in the block."""

    first: int
    last: int
    size: int
    start: int = 0


def pack(uses: Collection[Use]) -> int:
    """Set each use's start, and return the block's size. The largest go first, each into the lowest gap that fits."""
    placed: list[Use] = []
    for use in sorted(uses, key=lambda use: (-use.size, use.first)):
        in_the_way = [other for other in placed if other.first <= use.last and use.first <= other.last]
        for other in sorted(in_the_way, key=lambda other: other.start):
            if use.start + use.size <= other.start:
                break
            use.start = max(use.start, other.start + other.size)
        placed.append(use)
    return max((use.start + use.size for use in uses), default=0)
