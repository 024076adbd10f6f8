"""Memory for large outputs. A fresh page costs more than writing it, so what the caller has dropped is reused."""

import collections
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .system import pages

_SMALLEST = 128 << 10  # The system's allocator reuses blocks of fewer bytes well.


class OutputMemory:
    """A session's segments share one, since the tensors that pass between them are outputs too."""

    def __init__(self, outputs: int = 0) -> None:
        self.serve(outputs)

    def serve(self, outputs: int) -> None:
        """Keep no more idle blocks than two runs need."""
        self.idle: collections.deque[np.ndarray] = collections.deque(maxlen=2 * outputs)

    def allocator(self, size: int) -> Callable[[Sequence[int], np.dtype], np.ndarray]:
        return self.new_array if size >= _SMALLEST else pages.new_array

    def new_array(self, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
        size = math.prod(shape) * dtype.itemsize
        block = self._reuse(size)
        # Some room to spare serves the next steps of an output that grows, as a decoder's cache does.
        block = pages.allocate_exactly(size + size // 8) if block is None else block
        return np.asarray(_Lease(block, size, self.idle)).view(dtype).reshape(shape)

    def _reuse(self, size: int) -> np.ndarray | None:
        idle = self.idle
        for _ in range(len(idle)):
            try:
                block = idle.pop()
            except IndexError:  # Another thread took the last.
                break
            if size <= len(block) <= size + size // 2:
                return block
            idle.appendleft(block)
        return None


class _Lease:
    """NumPy keeps this as the base of an output and of its views, so it dies with the last of them."""

    def __init__(self, block: np.ndarray, size: int, idle: collections.deque[np.ndarray]) -> None:
        self._block, self._idle = block, weakref.ref(idle)
        self.__array_interface__: dict[str, Any] = block[:size].__array_interface__

    def __del__(self) -> None:
        if (idle := self._idle()) is not None:
            idle.append(self._block)
