"""Aligned memory, on huge pages where it is large."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Sequence

import numpy as np

from ...errors import RuntimeException
from .resources import require_memory

HUGE_PAGE = 2 << 20
CACHE_LINE = 64

new_array = np.empty  # Small outputs come from here, and tests replace it.


def _aligned(raw: np.ndarray, size: int, alignment: int) -> np.ndarray:
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


def allocate_exactly(size: int) -> np.ndarray:
    """Returns `size` bytes that start on a cache line, and are not rounded up to a huge page."""
    require_memory(size)
    return _aligned(np.empty(size + CACHE_LINE, np.uint8), size, CACHE_LINE)


def allocate(size: int) -> np.ndarray:
    """Returns `size` zero bytes that start on a cache line."""
    if size < HUGE_PAGE // 4:
        return _aligned(np.zeros(size + CACHE_LINE, np.uint8), size, CACHE_LINE)
    require_memory(size)
    try:
        region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise RuntimeException(f"cannot allocate {size} bytes: {error.strerror}") from error
    with contextlib.suppress(OSError):  # Only some systems have huge pages.
        region.madvise(mmap.MADV_HUGEPAGE)
    return _aligned(np.frombuffer(region, np.uint8), size, HUGE_PAGE)


def trim() -> None:
    """Give the system what has been freed. glibc would keep it for later, and other C libraries do not."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


class Heap:
    """Hands out zeroed arrays from shared blocks, so that small weights also lie on huge pages."""

    def __init__(self) -> None:
        self._room = np.empty(0, np.uint8)
        self._used = 0

    def zeros(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._room):
            self._room = allocate(max(size, 2 * self._used, 1 << 14))
        self._used += size
        block, self._room = self._room[:size], self._room[size + -size % CACHE_LINE :]
        return block.view(dtype).reshape(shape)
