"""A tensor in a GPU's memory. This module needs nothing from the `cuda` extra."""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from .device import Device


class DeviceArray:
    """Its elements are in C order. `owner` keeps the memory alive, unless that is the caller's duty."""

    def __init__(self, device: Device, address: int, shape: Sequence[int], dtype: np.dtype, owner: object) -> None:
        self.device, self.address, self.shape, self.dtype, self.owner = device, address, tuple(shape), dtype, owner
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Returns a copy on the host."""
        if copy is False:
            raise ValueError("a tensor on a GPU cannot be read as a NumPy array without a copy")
        array = np.empty(self.shape, self.dtype)
        with self.device:
            self.device.copy(array.ctypes.data, self.address, self.nbytes)
        return np.asarray(array, dtype)

    def fill(self, source: np.ndarray | DeviceArray) -> None:
        """Copy from an array with as many elements of the same type."""
        source = source if isinstance(source, DeviceArray) else np.asarray(source, order="C")
        assert source.nbytes == self.nbytes
        with self.device:
            self.device.copy(self.address, address_of(source), self.nbytes)


def address_of(array: np.ndarray | DeviceArray) -> int:
    return array.address if isinstance(array, DeviceArray) else array.ctypes.data


def viewed(address: int, shape: Sequence[int], dtype: np.dtype, owner: object) -> np.ndarray:
    """Returns a view of that memory, which keeps `owner` alive."""
    size = math.prod(shape) * dtype.itemsize
    interface = {"data": (address, False), "shape": (size,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype).reshape(shape)
