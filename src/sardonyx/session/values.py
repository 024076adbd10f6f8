"""`OrtValue`: a tensor, a sequence or a map that passes between runs. It wraps a NumPy value or a `DeviceArray`."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ..cuda import open_device
from ..cuda.runtime import dlpack
from ..cuda.runtime.arrays import DeviceArray, address_of
from ..errors import EPFail

if TYPE_CHECKING:
    from ..cuda.runtime.memory import Memory

Array = np.ndarray | DeviceArray


def memory_of(device_type: str, device_id: int) -> Memory | None:
    """Returns a GPU's memory, or None for the CPU's."""
    if device_type.lower() == "cpu":
        return None
    if device_type.lower() not in ("cuda", "gpu"):
        raise RuntimeError(f"there is no {device_type!r} device: values live on the 'cpu' or on 'cuda'")
    try:
        return open_device(operator.index(device_id))
    except EPFail as error:
        raise RuntimeError(f"the {device_type!r} device is not available: {error.reason}") from None


def _layout(shape: Sequence[int], element_type: Any) -> tuple[tuple[int, ...], np.dtype]:
    """`element_type` is NumPy's, or an `onnx.TensorProto` code."""
    sizes = tuple(map(operator.index, shape))
    dtype = dtype_for(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if any(size < 0 for size in sizes):
        raise RuntimeError(f"the shape {list(sizes)} has a negative size")
    if dtype.kind in "OUS":
        raise RuntimeError("only numeric tensors can be made from a shape and a type")
    return sizes, dtype


def array_at(pointer: int, shape: Sequence[int], element_type: Any, memory: Memory | None = None) -> Array:
    """Returns a view of memory that the caller owns and keeps alive."""
    sizes, dtype = _layout(shape, element_type)
    if 0 in sizes:
        return memory.empty(sizes, dtype) if memory else np.empty(sizes, dtype)
    if not pointer:
        raise RuntimeError(f"a tensor of shape {list(sizes)} cannot lie at a null pointer")
    size = math.prod(sizes) * dtype.itemsize
    if memory is None:
        return np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(pointer)), dtype).reshape(sizes)
    with memory.device:
        if not (memory.device.holds(pointer) and memory.device.holds(pointer + size - 1)):
            raise RuntimeError(f"{size} bytes at {pointer:#x} do not lie on CUDA device {memory.device.number}")
    return DeviceArray(memory.device, pointer, sizes, dtype, None)


def overwrite(target: Array, source: Array) -> None:
    """The source must have as many elements as the target, of the same type."""
    if isinstance(target, DeviceArray):
        target.fill(source)
    else:
        target[...] = np.asarray(source).reshape(target.shape)


def dtype_for(element_type: int) -> np.dtype:
    """This module imports onnx only where its type codes are asked for, since a cache hit does without it."""
    from ..graph.tensors import dtype_of

    return dtype_of(element_type)


class OrtValue:
    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """The value shares the array's memory if that is in C order and the device is the CPU."""
        memory = memory_of(device_type, device_id)
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OUS":
            raise RuntimeError("an OrtValue can only be made from a NumPy array of numbers")
        return cls(memory.copy_of(numpy_obj) if memory else np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        """Read the array's bits as another type of the same width."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), dtype_for(onnx_element_type)
        if dtype.itemsize != array.itemsize or dtype.hasobject:
            raise RuntimeError(f"elements of {array.dtype} cannot be read as {dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        memory, layout = memory_of(device_type, device_id), _layout(shape, element_type)
        return cls(memory.zeros(*layout) if memory else np.zeros(*layout))

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> OrtValue:
        """`data` is a capsule, or anything that has `__dlpack__`."""
        array = dlpack.imported(data)
        if isinstance(array, DeviceArray):
            if is_bool_tensor and array.dtype.itemsize == 1:
                array.dtype = np.dtype(np.bool_)
            return cls(array)
        return cls.ortvalue_from_numpy(array.view(np.bool_) if is_bool_tensor else array)

    @property
    def _ortvalue(self) -> OrtValue:
        """Packages reach for ONNX Runtime's inner object to get at DLPack."""
        return self

    @property
    def tensor(self) -> Array:
        if not isinstance(self.contents, Array):
            raise RuntimeError("this OrtValue does not hold a tensor")
        return self.contents

    def numpy(self) -> np.ndarray:
        """Returns the tensor itself, or a copy if it is on a GPU."""
        return self.contents if isinstance(self.tensor, np.ndarray) else np.asarray(self.contents)

    def shape(self) -> list[int]:
        return list(self.tensor.shape)

    def data_type(self) -> str:
        import onnx

        if isinstance(self.contents, list):
            return f"seq({OrtValue(self.contents[0]).data_type()})" if self.contents else "seq()"
        if self.is_tensor():
            return f"tensor({onnx.TensorProto.DataType.Name(self.element_type()).lower()})"
        return "map" if isinstance(self.contents, dict) else ""

    def element_type(self) -> int:
        import onnx

        tensor = self.contents[0] if self.is_tensor_sequence() else self.tensor
        return int(onnx.helper.np_dtype_to_tensor_dtype(tensor.dtype))

    def data_ptr(self) -> int:
        return address_of(self.tensor)

    def device_name(self) -> str:
        return "cuda" if isinstance(self.contents, DeviceArray) else "cpu"

    def tensor_size_in_bytes(self) -> int:
        return self.tensor.nbytes

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, Array)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list) and all(isinstance(item, np.ndarray) for item in self.contents)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"the new contents must be an array or an OrtValue, not {type(data).__name__}")
        target, source = self.tensor, data.tensor if isinstance(data, OrtValue) else data
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise RuntimeError(f"it holds {target.size} of {target.dtype}, not {source.size} of {source.dtype}")
        overwrite(target, source)

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        tensor = self.tensor
        return dlpack.exported(tensor, **options) if isinstance(tensor, DeviceArray) else tensor.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack.device_of(self.contents)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.tensor, dtype, copy=copy)
