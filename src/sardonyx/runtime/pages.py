"""Aligned memory, on huge pages where it is large."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import numpy as np

from ..errors import RuntimeException
from .resources import require_memory

HUGE_PAGE = 2 << 20
CACHE_LINE = 64

new_array = np.empty  # for outputs, which the caller keeps


def on_huge_pages(region: mmap.mmap) -> np.ndarray:
    """The region's bytes."""
    with contextlib.suppress(AttributeError, OSError):  # only some systems have huge pages
        region.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(region, np.uint8)


def allocate(size: int) -> np.ndarray:
    """`size` zero bytes that start on a cache line."""
    if size < HUGE_PAGE // 4:
        raw, alignment = np.zeros(size + CACHE_LINE, np.uint8), CACHE_LINE
    else:
        require_memory(size)
        try:
            region = mmap.mmap(-1, size + 2 * HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise RuntimeException(f"cannot allocate {size} bytes: {error.strerror}") from error
        raw, alignment = on_huge_pages(region), HUGE_PAGE
    start = -raw.ctypes.data % alignment
    return raw[start : start + size]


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
