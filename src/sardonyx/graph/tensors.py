"""The contents of a model's tensors, inline or in files beside it."""

import math
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper

from ..containment import contained_path
from ..errors import Fail, InvalidGraph, NoSuchFile
from ..runtime.resources import require_memory
from .limits import MAX_EXPANDED_BYTES, within


def dtype_of(element_type: int) -> np.dtype:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise InvalidGraph(f"{element_type} is not an element type") from None


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    """Strings come as `str` objects."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return read_tensor(tensor.raw)
    if isinstance(tensor, ir.StringTensor):
        with _fitting(tensor.name, tensor.shape.numpy()):
            return np.array([text.decode() for text in tensor.string_data()], object).reshape(tensor.shape.numpy())
    if isinstance(tensor, ir.ExternalTensor):  # onnx-ir would open it by rules of its own
        raise InvalidGraph(f"the tensor {tensor.name!r} cannot have external data in this place")
    return tensor.numpy()


@contextmanager
def _fitting(name: str | None, shape: Sequence[int]) -> Iterator[None]:
    if any(size < 0 for size in shape):
        raise InvalidGraph(f"the tensor {name!r} has a negative size in its shape {list(shape)}")
    try:
        yield
    except (ValueError, TypeError, OverflowError, MemoryError) as error:
        raise InvalidGraph(f"the data of the tensor {name!r} does not fit its shape {list(shape)}: {error}") from error


def tensor_of(array: np.ndarray, name: str | None = None) -> ir.TensorProtocol:
    if array.dtype == object:
        return ir.StringTensor([text.encode() for text in array.flat], shape=ir.Shape(array.shape), name=name)
    return ir.Tensor(array, name=name)


def weight_bytes(model: ir.Model) -> int:
    """Of its initialisers, in subgraphs too."""
    weights = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    return sum(tensor.nbytes for tensor in weights if tensor is not None)


def read_tensor(proto: TensorProto, folder: Path | None = None) -> np.ndarray:
    """Large external data is mapped, not read."""
    dtype = dtype_of(proto.data_type)
    with _fitting(proto.name, proto.dims):
        if proto.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(proto)
        bits = ir.DataType(proto.data_type).bitwidth
        data = _external_bytes(proto, folder, -(-math.prod(proto.dims) * bits // 8))
        if bits >= 8:
            return data.view(dtype).reshape(proto.dims)
        return numpy_helper.to_array(TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=data.tobytes()))


def check_extent(proto: TensorProto) -> None:
    for entry in proto.external_data:
        if entry.key in ("offset", "length") and not (entry.value.isascii() and entry.value.isdigit()):
            raise Fail(f"the external data of the tensor {proto.name!r} cannot have the {entry.key} {entry.value!r}")


def _external_bytes(proto: TensorProto, folder: Path | None, size: int) -> np.ndarray:
    entries = {entry.key: entry.value for entry in proto.external_data}
    location = os.fsdecode(entries.get("location", ""))
    subject = f"the external data {location!r} of the tensor {proto.name!r}"
    if folder is None:
        raise Fail(f"{subject} cannot be found: give the model as a path")
    path = contained_path(folder, location)
    if path is None:
        raise Fail(f"{subject} lies outside the model's folder")
    check_extent(proto)
    offset, length = int(entries.get("offset", 0)), int(entries.get("length", size))
    try:
        if not path.is_file():
            raise NoSuchFile(f"{subject} does not exist")
        if length != size or offset + size > path.stat().st_size:
            raise Fail(
                f"{subject} needs {size} bytes at offset {offset}, which disagrees with its length or its file's size"
            )
        if size < 1 << 16:
            return np.fromfile(path, np.uint8, size, offset=offset)
        return np.asarray(_mapped(path)[offset : offset + size])
    except OSError as error:
        raise Fail(f"{subject} cannot be read: {error.strerror}") from error


_mappings: weakref.WeakValueDictionary[tuple[int, ...], np.memmap] = weakref.WeakValueDictionary()


def _mapped(path: Path) -> np.memmap:
    status = path.stat()
    key = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    mapping = _mappings.get(key)
    return _mappings.setdefault(key, np.memmap(path, np.uint8, "r")) if mapping is None else mapping


def densify(sparse: onnx.SparseTensorProto, folder: Path | None) -> TensorProto:
    values, places = read_tensor(sparse.values, folder), read_tensor(sparse.indices, folder)
    size = math.prod(sparse.dims) * values.itemsize
    within(size, MAX_EXPANDED_BYTES, f"the number of bytes in the sparse tensor {sparse.values.name!r}")
    require_memory(3 * size)  # the array, and protobuf's copies
    with _fitting(sparse.values.name, sparse.dims):
        if values.shape != places.shape[:1]:
            raise ValueError(f"it has {values.size} values but indices of shape {list(places.shape)}")
        array = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
        coordinates = (places,) if places.ndim == 1 else tuple(places.T)
        array.flat[np.ravel_multi_index(coordinates, (array.size,) if places.ndim == 1 else array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)
