"""`OrtValue`: a tensor, a sequence or a map that passes between runs. On the CPU it wraps the NumPy value."""

from __future__ import annotations

import ctypes
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

_DLPACK_CPU = (1, 0)


def check_device(device_type: str) -> None:
    if device_type.lower() != "cpu":
        raise RuntimeError(f"there is no {device_type!r} device: values live on the 'cpu'")


def _layout(shape: Sequence[int], element_type: Any) -> tuple[tuple[int, ...], np.dtype]:
    """`element_type` is NumPy's, or an `onnx.TensorProto` code."""
    sizes = tuple(map(operator.index, shape))
    dtype = dtype_for(element_type) if isinstance(element_type, int) else np.dtype(element_type)
    if any(size < 0 for size in sizes):
        raise RuntimeError(f"the shape {list(sizes)} has a negative size")
    if dtype.kind in "OUS":
        raise RuntimeError("only numeric tensors can be made from a shape and a type")
    return sizes, dtype


def array_at(pointer: int, shape: Sequence[int], element_type: Any) -> np.ndarray:
    """A view of memory that the caller owns and keeps alive."""
    sizes, dtype = _layout(shape, element_type)
    if 0 in sizes:
        return np.empty(sizes, dtype)
    if not pointer:
        raise RuntimeError(f"a tensor of shape {list(sizes)} cannot lie at a null pointer")
    memory = (ctypes.c_ubyte * (math.prod(sizes) * dtype.itemsize)).from_address(pointer)
    return np.frombuffer(memoryview(memory), dtype).reshape(sizes)


def dtype_for(element_type: int) -> np.dtype:
    """onnx is imported only here and below, where its codes are asked for: a cache hit does without it."""
    from ..graph.tensors import dtype_of

    return dtype_of(element_type)


def element_code(dtype: np.dtype) -> int:
    import onnx

    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype))


def _type_name(value: Any) -> str:
    import onnx

    if isinstance(value, list):
        return f"seq({_type_name(value[0])})" if value else "seq()"
    if isinstance(value, np.ndarray):
        return f"tensor({onnx.TensorProto.DataType.Name(element_code(value.dtype)).lower()})"
    return "map" if isinstance(value, dict) else ""


class _Capsule:
    """NumPy takes a DLPack capsule only from an object that offers it."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class OrtValue:
    def __init__(self, contents: Any) -> None:
        self.contents = contents

    @classmethod
    def ortvalue_from_numpy(
        cls, numpy_obj: np.ndarray, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        """Shares the array's memory, if that is in C order."""
        check_device(device_type)
        if not isinstance(numpy_obj, np.ndarray) or numpy_obj.dtype.kind in "OUS":
            raise RuntimeError("an OrtValue can only be made from a NumPy array of numbers")
        return cls(np.asarray(numpy_obj, order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, data: np.ndarray, onnx_element_type: int) -> OrtValue:
        """The array's bits, read as another type of the same width."""
        array, dtype = cls.ortvalue_from_numpy(data).numpy(), dtype_for(onnx_element_type)
        if dtype.itemsize != array.itemsize or dtype.hasobject:
            raise RuntimeError(f"elements of {array.dtype} cannot be read as {dtype}")
        return cls(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1
    ) -> OrtValue:
        check_device(device_type)
        return cls(np.zeros(*_layout(shape, element_type)))

    @classmethod
    def from_dlpack(cls, data: Any, is_bool_tensor: bool = False) -> OrtValue:
        """From a capsule, or from anything that has `__dlpack__`."""
        array = np.from_dlpack(data if hasattr(data, "__dlpack__") else _Capsule(data))
        return cls.ortvalue_from_numpy(array.view(np.bool_) if is_bool_tensor else array)

    @property
    def _ortvalue(self) -> OrtValue:
        """Packages reach for ONNX Runtime's inner object to get at DLPack."""
        return self

    def numpy(self) -> np.ndarray:
        """The tensor itself, not a copy."""
        if not isinstance(self.contents, np.ndarray):
            raise RuntimeError("this OrtValue does not hold a tensor")
        return self.contents

    def shape(self) -> list[int]:
        return list(self.numpy().shape)

    def data_type(self) -> str:
        return _type_name(self.contents)

    def element_type(self) -> int:
        return element_code((self.contents[0] if self.is_tensor_sequence() else self.numpy()).dtype)

    def data_ptr(self) -> int:
        return self.numpy().ctypes.data

    def device_name(self) -> str:
        return "cpu"

    def tensor_size_in_bytes(self) -> int:
        return self.numpy().nbytes

    def has_value(self) -> bool:
        return self.contents is not None

    def is_tensor(self) -> bool:
        return isinstance(self.contents, np.ndarray)

    def is_tensor_sequence(self) -> bool:
        return isinstance(self.contents, list) and all(isinstance(item, np.ndarray) for item in self.contents)

    def is_sparse_tensor(self) -> bool:
        return False

    def update_inplace(self, data: np.ndarray | OrtValue) -> None:
        if not isinstance(data, np.ndarray | OrtValue):
            raise TypeError(f"the new contents must be an array or an OrtValue, not {type(data).__name__}")
        target, source = self.numpy(), np.asarray(data)
        if (source.size, source.dtype) != (target.size, target.dtype):
            raise RuntimeError(f"it holds {target.size} of {target.dtype}, not {source.size} of {source.dtype}")
        target[...] = source.reshape(target.shape)

    def to_dlpack(self) -> Any:
        return self.numpy().__dlpack__()

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.numpy(), dtype, copy=copy)
