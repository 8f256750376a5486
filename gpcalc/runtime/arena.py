"""Memory for a step's large arrays, kept between steps.

The first touch of a fresh page of memory costs a page fault, and for a step's arrays those faults take about as long as
the arithmetic. The system's allocator either gives freed pages back to the operating system, so that they are fresh
again, or lets them fragment. So a rank keeps one block of memory from step to step, and cuts its large arrays from it.
"""

import math
import weakref
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from gpcalc.runtime.alignment import PAGE, map_pages

_SPARE_FACTOR = 1.5  # a new block is this much larger than the last step's peak, for gaps and for growth
_WASTE_FACTOR = 4  # a block that is this much larger than the last step's peak is replaced


@dataclass(slots=True)
class _Span:
    """Bytes that have been handed out. They are free again once their array is gone."""

    start: int  # in the arena's block, or zero for a span that has a mapping of its own
    size: int
    array: weakref.ref  # calling it gives None once the array is gone


class Arena:
    """Hands out page-aligned arrays. An array's space is free again once nothing refers to it or to a view of it.

    An array goes into the first gap of the block that is large enough. If there is none, it gets a mapping of its own,
    and the next `resize` makes a larger block. So the first step is slow, and later steps touch no fresh page.
    """

    def __init__(self) -> None:
        self._block = np.empty(0, np.uint8)
        self._inside: list[_Span] = []  # in the block, sorted by start
        self._outside: list[_Span] = []  # those that did not fit
        self._peak = 0  # the most bytes in use at once, since the last resize
        self._overflowed = False  # whether any array has not fitted since then

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        """Like `np.empty`."""
        used = math.prod(shape) * np.dtype(dtype).itemsize
        size = (used // PAGE + 1) * PAGE  # whole pages, and never none

        self._inside = [span for span in self._inside if span.array() is not None]
        self._outside = [span for span in self._outside if span.array() is not None]
        in_use = sum(span.size for span in self._inside + self._outside)
        self._peak = max(self._peak, in_use + size)

        start, place_in_list = self._first_gap(size)
        if start + size <= len(self._block):
            # A view of a slice would refer to the block, and let the slice die. Going through a memoryview makes
            # `owner` the base of every view, so it lives as long as they do.
            owner = np.frombuffer(self._block[start : start + size].data, np.uint8)
            self._inside.insert(place_in_list, _Span(start, size, weakref.ref(owner)))
        else:
            owner = map_pages(size)
            self._outside.append(_Span(0, size, weakref.ref(owner)))
            self._overflowed = True
        return owner[:used].view(dtype).reshape(shape)

    def _first_gap(self, size: int) -> tuple[int, int]:
        """Return where the first gap of `size` bytes starts, and how many spans lie before it.

        If no gap between the spans is large enough, it is the one after the last span, where the block may end sooner.
        """
        start = 0
        for index, span in enumerate(self._inside):
            if span.start - start >= size:
                return start, index
            start = span.start + span.size
        return start, len(self._inside)

    def resize(self) -> None:
        """Fit the block to what the last step needed. Call it between steps.

        Spare room is free, since pages cost nothing until they are touched. Arrays in an old block keep it alive.
        """
        if self._overflowed or len(self._block) > _WASTE_FACTOR * self._peak:
            self._block = map_pages(int(_SPARE_FACTOR * self._peak) + PAGE)
            self._inside = []
        self._peak = 0
        self._overflowed = False
