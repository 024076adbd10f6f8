"""The contents of a model's tensors, in its protobuf or in the blocks of its image."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, numpy_helper

from ..errors import InvalidGraph
from ..runtime.system.mapping import stowed
from ..runtime.system.resources import require_memory
from .limits import MAX_EXPANDED_BYTES, within


def dtype_of(element_type: int) -> np.dtype:
    try:
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    except KeyError:
        raise InvalidGraph(f"{element_type} is not an element type") from None


def array_of(tensor: ir.TensorProtocol) -> np.ndarray:
    """Strings are returned as `str` objects."""
    if isinstance(tensor, ir.serde.TensorProtoTensor):
        return read_tensor(tensor.raw)
    if isinstance(tensor, ir.StringTensor):
        with _fitting(tensor.name, tensor.shape.numpy()):
            return np.array([text.decode() for text in tensor.string_data()], object).reshape(tensor.shape.numpy())
    if isinstance(tensor, ir.ExternalTensor):  # onnx-ir would open it by rules of its own.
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
    return ir.Tensor(stowed(array), name=name)


def stored_bytes(proto: TensorProto) -> int:
    """Returns how long the tensor's raw or external data must be."""
    with _fitting(proto.name, proto.dims):
        dtype_of(proto.data_type)
        return -(-math.prod(proto.dims) * ir.DataType(proto.data_type).bitwidth // 8)


def read_tensor(proto: TensorProto, blocks: Sequence[np.ndarray] = ()) -> np.ndarray:
    """External data is a view of one of the `blocks` of the model's image."""
    dtype = dtype_of(proto.data_type)
    with _fitting(proto.name, proto.dims):
        if proto.data_location != TensorProto.EXTERNAL:
            return numpy_helper.to_array(proto)
        if not blocks:
            raise InvalidGraph(f"the tensor {proto.name!r} cannot have external data in this place")
        data = blocks[int(proto.external_data[0].value)]
        if ir.DataType(proto.data_type).bitwidth >= 8:
            return data.view(dtype).reshape(proto.dims)
        return numpy_helper.to_array(TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=data.tobytes()))


def densify(sparse: onnx.SparseTensorProto, blocks: Sequence[np.ndarray]) -> TensorProto:
    values, places = read_tensor(sparse.values, blocks), read_tensor(sparse.indices, blocks)
    size = math.prod(sparse.dims) * values.itemsize
    within(size, MAX_EXPANDED_BYTES, f"the number of bytes in the sparse tensor {sparse.values.name!r}")
    require_memory(3 * size)  # Protobuf makes two copies of the array.
    with _fitting(sparse.values.name, sparse.dims):
        if values.shape != places.shape[:1]:
            raise ValueError(f"it has {values.size} values but indices of shape {list(places.shape)}")
        array = np.full(sparse.dims, "" if values.dtype == object else 0, values.dtype)
        coordinates = (places,) if places.ndim == 1 else tuple(places.T)
        array.flat[np.ravel_multi_index(coordinates, (array.size,) if places.ndim == 1 else array.shape)] = values
    return numpy_helper.from_array(array, sparse.values.name)
