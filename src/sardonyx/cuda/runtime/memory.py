"""Blocks of a card's memory and of pinned memory. Allocating and freeing stall the card, so blocks are reused."""

import math
import weakref
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from ...runtime.system.locks import Lock
from .arrays import DeviceArray
from .device import Device, OutOfMemory

_MOST_IDLE = 512 << 20  # bytes in each pool
_SMALLEST = 512


class Block:
    """Its memory returns to the pool when this object is dropped."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.size = address, size


class Pool:
    def __init__(self, device: Device, pinned: bool) -> None:
        self._device, self._pinned = device, pinned
        self._lock = Lock()
        self._idle: dict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0

    def take(self, size: int, lasting: bool = False) -> Block:
        """A `lasting` block is no larger than it must be, and is freed when it is dropped."""
        step = 1 if lasting else 1 << max(size.bit_length() - 4, 0)
        size = max(math.ceil(size / step) * step, _SMALLEST)
        with self._lock:
            try:
                address = self._idle[size].pop()
                self._idle_bytes -= size
            except IndexError:
                address = self._allocate(size)
        block = Block(address, size)
        weakref.finalize(block, self._give_back, address, size, lasting).atexit = False
        return block

    def _allocate(self, size: int) -> int:
        with self._device:
            try:
                return self._device.allocate(size, self._pinned)
            except OutOfMemory:
                self.release()
                return self._device.allocate(size, self._pinned)

    def _give_back(self, address: int, size: int, lasting: bool) -> None:
        with self._lock:
            if lasting or size > _MOST_IDLE:
                self._device.free(address, self._pinned)
                return
            if self._idle_bytes + size > _MOST_IDLE:
                self.release()
            self._idle[size].append(address)
            self._idle_bytes += size

    def release(self) -> None:
        """Free the idle blocks."""
        with self._lock:
            idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
            for addresses in idle.values():
                for address in addresses:
                    self._device.free(address, self._pinned)


class Memory:
    """What all the sessions on one card share."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.blocks, self.pinned = Pool(device, pinned=False), Pool(device, pinned=True)

    def empty(self, shape: Sequence[int], dtype: np.dtype, lasting: bool = False) -> DeviceArray:
        block = self.blocks.take(math.prod(shape) * dtype.itemsize, lasting)
        return DeviceArray(self.device, block.address, shape, dtype, block)

    def zeros(self, shape: Sequence[int], dtype: np.dtype) -> DeviceArray:
        array = self.empty(shape, dtype)
        with self.device:
            self.device.clear(array.address, array.nbytes)
        return array

    def copy_of(self, array: np.ndarray | DeviceArray, lasting: bool = False) -> DeviceArray:
        copy = self.empty(array.shape, array.dtype, lasting)
        copy.fill(array)
        return copy
