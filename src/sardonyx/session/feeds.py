"""Check what a run is given against what the model declares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import InvalidArgument
from ..maps import typed_map
from ..ports import Port
from ..runtime.interpreter import for_native_code
from .values import OrtValue


def plain_arrays(names: Sequence[str], feed: Mapping[str, Any]) -> list[np.ndarray] | None:
    """Returns the feed in the order of `names`, unchecked, if it holds a NumPy array for each and nothing else."""
    if type(feed) is not dict or len(feed) != len(names):
        return None
    arrays = []
    for name in names:
        value = feed.get(name)
        if type(value) is not np.ndarray:
            return None
        arrays.append(for_native_code(value))
    return arrays


def checked(port: Port, value: Any) -> Any:
    """Check `value`, and return it in the form that programs take."""
    if isinstance(value, OrtValue):
        value = value.contents
    if value is None:
        if port.type.startswith("optional"):
            return None
        raise InvalidArgument(f"the input {port.name!r} is not optional, so it cannot be None")
    if port.type.startswith("map("):
        try:
            return typed_map(value, port.dtype)
        except InvalidArgument as error:
            raise error.at(f"the input {port.name!r}") from None
    if "seq(" in port.type:
        if not isinstance(value, list | tuple):
            raise InvalidArgument(
                f"the input {port.name!r} is a sequence, so it needs a list, not {type(value).__name__}"
            )
        return list(value) if "map(" in port.type else [_tensor(port, item) for item in value]
    array = _tensor(port, value)
    shape = port.shape
    if shape and array.shape != shape:  # Exporters declare scalars loosely, so ONNX Runtime lets them have any shape.
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(isinstance(declared, int) and declared != size for declared, size in sizes):
            raise InvalidArgument(f"the input {port.name!r} must have shape {list(shape)}, not {list(array.shape)}")
    return array


def _tensor(port: Port, value: Any) -> np.ndarray:
    if not isinstance(value, np.ndarray):
        try:
            value = np.asarray(value, port.dtype if isinstance(value, list) else None)
        except (ValueError, TypeError, OverflowError) as error:
            raise InvalidArgument(f"the input {port.name!r} cannot be read as {port.type}: {error}") from error
    if not value.dtype.isnative:
        value = value.astype(value.dtype.newbyteorder("="))
    if port.dtype is not None and value.dtype != port.dtype:
        if port.dtype.kind != "O" or value.dtype.kind not in "UST":
            raise InvalidArgument(
                f"the input {port.name!r} is {port.type}, so it needs {port.dtype}, not {value.dtype}"
            )
        value = (np.char.decode(value) if value.dtype.kind == "S" else value).astype(object)
    elif port.dtype is not None and port.dtype.kind == "O" and not set(map(type, value.flat)) <= {str}:
        value = np.fromiter(map(str, value.flat), object).reshape(value.shape)  # A pandas column has NaN in gaps.
    return for_native_code(np.asarray(value))
