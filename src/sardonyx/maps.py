"""ONNX's maps, which are dicts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import InvalidArgument


class TypedMap(dict[Any, Any]):
    """A dict that knows the declared type of its values. Python's numbers do not tell, and an empty dict cannot."""

    dtype: np.dtype


def typed_map(value: Any, dtype: np.dtype | None = None) -> TypedMap:
    """`value` is a mapping, or a list or array of just one. If no type is declared, numbers are float32."""
    if isinstance(value, TypedMap) and dtype is None:
        return value
    if isinstance(value, list | np.ndarray) and np.shape(value) == (1,):
        value = value[0]
    if not isinstance(value, Mapping):
        raise InvalidArgument(f"a map must be a dict, not {type(value).__name__}")
    result = TypedMap(value)
    undeclared = np.dtype(object if any(isinstance(x, str) for x in value.values()) else np.float32)
    result.dtype = undeclared if dtype is None else dtype
    return result
