"""The generator for NVIDIA GPUs, which writes Triton source, and what runs its kernels.

This module needs nothing from the `cuda` extra.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from ..errors import EPFail

if TYPE_CHECKING:
    from .runtime.memory import Memory

_TRITONS = "3.6", "3.7", "3.8", "3.9"  # `device.py` launches kernels by the conventions that these share.


@functools.cache
def triton_version() -> str:
    """Returns Triton's version without importing it. It raises `EPFail` unless the whole extra is installed."""
    import importlib.metadata  # It is slow to import, and of no use to the CPU provider.

    try:
        version, _ = map(importlib.metadata.version, ("triton", "cuda-bindings"))
    except importlib.metadata.PackageNotFoundError as error:
        raise EPFail(f"the package {error.name} is missing: pip install 'sardonyx[cuda]'") from None
    if ".".join(version.split(".")[:2]) not in _TRITONS:
        raise EPFail(f"it needs Triton {_TRITONS[0]} to {_TRITONS[-1]}, not {version}: pip install 'sardonyx[cuda]'")
    return version


@functools.cache
def open_device(number: int) -> Memory:
    """Returns the memory of the GPU with this number, or raises an `EPFail` that says what is missing."""
    triton_version()
    from .runtime.device import Device, device_count
    from .runtime.memory import Memory

    if not 0 <= number < (count := device_count()):
        raise EPFail(f"there is no CUDA device {number}: the driver shows {count}")
    return Memory(Device(number))
