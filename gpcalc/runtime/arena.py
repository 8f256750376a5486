"""Memory for a step's large arrays, kept between steps.

Fresh pages cost a fault each, which for a step's arrays rivals the arithmetic. The system allocator
either returns them to the kernel or fragments, so large arrays come from one mapping, first fit.
"""

import contextlib
import math
import mmap
import weakref

import numpy as np
from numpy.typing import DTypeLike

from gpcalc.runtime.team import aligned_zeros

_PAGE, _HUGE_PAGE = 4096, 2**21


def _map(size: int) -> np.ndarray:
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def zeros_on_huge_pages(count: int, dtype: DTypeLike) -> np.ndarray:
    """For a table that kernels read at random. On small pages it falls unevenly on the L2 cache, and misses the TLB."""
    size = count * np.dtype(dtype).itemsize
    if size < _HUGE_PAGE // 8:
        return aligned_zeros(count, dtype)
    pages = _map(size + 2 * _HUGE_PAGE)
    start = -pages.ctypes.data % _HUGE_PAGE
    return pages[start : start + size].view(dtype)


class Arena:
    """Hands out page-aligned arrays. Their space is free again once nothing refers to them."""

    def __init__(self) -> None:
        self._block = np.empty(0, np.uint8)
        self._inside: list[tuple[int, int, weakref.ref]] = []  # start, stop, the array living there
        self._outside: list[tuple[int, weakref.ref]] = []  # arrays that did not fit
        self._peak = 0
        self._overflowed = False

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        used = math.prod(shape) * np.dtype(dtype).itemsize
        size = (used // _PAGE + 1) * _PAGE
        self._inside = [span for span in self._inside if span[2]() is not None]
        self._outside = [span for span in self._outside if span[1]() is not None]
        live = sum(stop - start for start, stop, _ in self._inside) + sum(n for n, _ in self._outside)
        self._peak = max(self._peak, live + size)

        start, slot = 0, 0
        while slot < len(self._inside) and self._inside[slot][0] - start < size:
            start = self._inside[slot][1]
            slot += 1
        if start + size <= len(self._block):
            # Going through a memoryview makes `owner` the base of every view, so it lives as long as they do.
            owner = np.frombuffer(self._block[start : start + size].data, np.uint8)
            self._inside.insert(slot, (start, start + size, weakref.ref(owner)))
        else:
            owner = _map(size)
            self._outside.append((size, weakref.ref(owner)))
            self._overflowed = True
        return owner[:used].view(dtype).reshape(shape)

    def resize(self) -> None:
        """Between steps: fit the mapping to what the last step needed. Untouched pages cost nothing."""
        if self._overflowed or 4 * self._peak < len(self._block):
            self._block = _map(self._peak * 3 // 2 + _PAGE)
            self._inside = []
        self._peak, self._overflowed = 0, False
