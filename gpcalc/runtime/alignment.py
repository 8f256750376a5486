"""Arrays that start on a cache line or on a page, as kernels want them. NumPy promises neither."""

import contextlib
import mmap

import numpy as np
from numpy.typing import DTypeLike

CACHE_LINE = 64  # bytes
PAGE = 4096  # bytes
_HUGE_PAGE = 2**21  # bytes
_WORTH_A_HUGE_PAGE = _HUGE_PAGE // 8  # bytes


def aligned_zeros(count: int, dtype: DTypeLike = np.uint8) -> np.ndarray:
    """Make a flat array of zeros that starts on a cache line. A vector load across two lines costs double."""
    size = count * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    to_boundary = -memory.ctypes.data % CACHE_LINE
    return memory[to_boundary : to_boundary + size].view(dtype)


def aligned(values: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Make a flat copy of `values` that starts on a cache line."""
    copy = aligned_zeros(values.size, dtype)
    copy[:] = values.ravel()
    return copy


def map_pages(size: int) -> np.ndarray:
    """Get `size` bytes of zeros straight from the operating system, on huge pages if it grants them."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def zeros_on_huge_pages(count: int, dtype: DTypeLike) -> np.ndarray:
    """Make a flat array of zeros for a table that kernels read at random.

    On small pages such a table falls unevenly on the L2 cache, and has more pages than the TLB can remember.
    """
    size = count * np.dtype(dtype).itemsize
    if size < _WORTH_A_HUGE_PAGE:
        return aligned_zeros(count, dtype)
    # One spare huge page lets the table start on a boundary, and the other lets it end inside a whole huge page.
    pages = map_pages(size + 2 * _HUGE_PAGE)
    to_boundary = -pages.ctypes.data % _HUGE_PAGE
    return pages[to_boundary : to_boundary + size].view(dtype)
