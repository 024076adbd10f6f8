"""Take the large tensors out of a serialised model, so that protobuf never copies them and their places are known."""

import contextlib
from collections.abc import Iterator
from typing import Any

import onnx
from onnx import TensorProto

from ..errors import InvalidGraph
from ..image import OWN_FILE
from .tensors import stored_bytes

_LARGE = 1 << 14  # bytes

# These are the fields that lead to weights, by kind of message and field number.
TENSOR_FIELDS: dict[Any, dict[int, Any]] = {
    kind.DESCRIPTOR: {field.number: field for field in kind.DESCRIPTOR.fields if field.name in names}
    for kind, *names in (
        (onnx.ModelProto, "graph", "functions"),
        (onnx.FunctionProto, "node", "attribute_proto"),
        (onnx.GraphProto, "node", "initializer", "sparse_initializer"),
        (onnx.NodeProto, "attribute"),
        (onnx.AttributeProto, "t", "g", "graphs", "sparse_tensor"),
        (onnx.SparseTensorProto, "values", "indices"),
    )
}
# A packed list of floats has the same bytes as raw data.
_PACKED = {
    TensorProto.FLOAT_DATA_FIELD_NUMBER: TensorProto.FLOAT,
    TensorProto.DOUBLE_DATA_FIELD_NUMBER: TensorProto.DOUBLE,
}
_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}


def without_weights(model: memoryview) -> Any:
    """Returns the model's bytes, with each large tensor as external data in `OWN_FILE`."""
    try:
        return _stripped(model, 0, len(model), onnx.ModelProto.DESCRIPTOR)
    except (LookupError, RecursionError):  # Protobuf will say whether it is damaged or only unusual.
        return model


def point_at(tensor: TensorProto, **entries: object) -> None:
    tensor.data_location = TensorProto.EXTERNAL
    del tensor.external_data[:]
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))


def _stripped(data: memoryview, start: int, end: int, kind: Any) -> bytes:
    if kind is TensorProto.DESCRIPTOR:
        return _stripped_tensor(data, start, end)
    parts: list[bytes | memoryview] = []
    for number, head, body, tail in _large_fields(data, start, end):
        if field := TENSOR_FIELDS[kind].get(number):
            inner = _stripped(data, body, tail, field.message_type)
            parts += data[start:head], _encoded(number << 3 | _DELIMITED), _encoded(len(inner)), inner
            start = tail
    return b"".join([*parts, data[start:end]])


def _stripped_tensor(data: memoryview, start: int, end: int) -> bytes:
    """A tensor that is in any way irregular stays whole, for the loader to judge."""
    match list(_large_fields(data, start, end)):
        case [(number, head, body, tail)]:
            tensor = TensorProto.FromString(b"".join([data[start:head], data[tail:end]]))
            is_raw = number == TensorProto.RAW_DATA_FIELD_NUMBER or _PACKED.get(number) == tensor.data_type
            has_more = tensor.HasField("raw_data") or tensor.float_data or tensor.double_data or tensor.data_location
            with contextlib.suppress(InvalidGraph):
                if is_raw and not has_more and stored_bytes(tensor) == tail - body:
                    point_at(tensor, location=OWN_FILE, offset=body)
                    return tensor.SerializeToString()
    return bytes(data[start:end])


def _large_fields(data: memoryview, position: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each large field's number, and where its tag starts, where its contents start and where it ends."""
    while (head := position) < end:
        tag, position = _varint(data, position)
        if tag & 7 == _DELIMITED:
            size, body = _varint(data, position)
            position = body + size
        else:
            size, position = 0, _varint(data, position)[1] if tag & 7 == _VARINT else position + _FIXED_BYTES[tag & 7]
        if position > end:
            raise IndexError("a field runs past its message")
        if size >= _LARGE:
            yield tag >> 3, head, body, position


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for length in range(10):
        value |= (data[position + length] & 0x7F) << 7 * length
        if data[position + length] < 0x80:
            return value, position + length + 1
    raise IndexError("a varint is too long")


def _encoded(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encoded(value >> 7)
