"""DLPack for tensors on a GPU. This module needs nothing from the `cuda` extra.

NumPy makes and consumes the capsules, and never reads the elements. It refuses any device but the CPU, so the
device field is changed around it.
"""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

from .. import open_device
from .arrays import DeviceArray, viewed

CPU, CUDA = 1, 2
LEGACY_STREAM = 1  # as DLPack numbers it
_DEVICE_OFFSETS = {b"dltensor": 8, b"dltensor_versioned": 40}  # The field follows the data's address.

_PARAMETERS = ctypes.py_object, ctypes.c_char_p
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, *_PARAMETERS)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_size_t, *_PARAMETERS)(("PyCapsule_GetPointer", ctypes.pythonapi))


def _consumed(capsule: Any) -> np.ndarray:
    """NumPy takes a capsule only from an object that offers it."""
    return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (CPU, 0)))


def _device_field(capsule: Any) -> Any:
    """Returns a writable view of the capsule's device type and number."""
    for name, offset in _DEVICE_OFFSETS.items():
        if _is_capsule(capsule, name):
            return (ctypes.c_int32 * 2).from_address(_contents(capsule, name) + offset)
    raise RuntimeError(f"this {type(capsule).__name__} is no DLPack capsule, or one that has been used")


def device_of(value: object) -> tuple[int, int]:
    return (CUDA, value.device.number) if isinstance(value, DeviceArray) else (CPU, 0)


def exported(
    array: DeviceArray,
    stream: object = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> Any:
    """No `stream` has to wait, since every call that writes a tensor has finished doing so when it returns."""
    if dl_device is not None and tuple(dl_device) != device_of(array):
        raise BufferError("a tensor on a GPU can only be exported to that GPU")
    array = open_device(array.device.number).copy_of(array) if copy else array
    capsule = viewed(array.address, array.shape, array.dtype, array).__dlpack__(max_version=max_version)
    _device_field(capsule)[:] = device_of(array)
    return capsule


def imported(data: Any) -> np.ndarray | DeviceArray:
    """Returns a tensor that shares the memory of a capsule, or of anything that has `__dlpack__`."""
    if hasattr(data, "__dlpack__"):
        if data.__dlpack_device__()[0] != CUDA:
            return np.from_dlpack(data)
        data = data.__dlpack__(stream=LEGACY_STREAM)
    field = _device_field(data)
    kind, number = field
    if kind != CUDA:
        return _consumed(data)
    device = open_device(number).device
    field[:] = CPU, 0
    try:
        view = _consumed(data)
    finally:
        field[:] = kind, number
    array, in_order = DeviceArray(device, view.ctypes.data, view.shape, view.dtype, view.base), view.flags.c_contiguous
    del view  # A debugger that printed it would read the card's address on the host.
    if not in_order:
        raise RuntimeError("a tensor on a GPU must be contiguous")
    return array
