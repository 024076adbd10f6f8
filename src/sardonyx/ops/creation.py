"""Tensors made from attributes and sizes."""

from typing import Any

import numpy as np

from ..plan.dtypes import F32, I64, STRING
from ..plan.expr import require
from ..plan.tensor import Constant, Tensor, from_sizes
from ..plan.views import full
from .registry import op

_CONSTANT_TYPES = {"value": None, "value_float": F32, "value_int": I64, "value_string": STRING}


@op("Constant")
def constant(**attributes: Any) -> Tensor:
    kinds = [name.removesuffix("s") for name in attributes]
    require(len(kinds) == 1 and kinds[0] in _CONSTANT_TYPES, f"it needs one value attribute, not {list(attributes)}")
    return Constant(next(iter(attributes.values())), _CONSTANT_TYPES[kinds[0]])


@op("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: np.ndarray | None = None) -> Tensor:
    value = np.zeros(1, F32) if value is None else value
    require(value.size == 1, "its value must have one element")
    return full(shape.sizes(), value.reshape(()), value.dtype)


@op("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return from_sizes(x.shape[start:end])


@op("Size")
def size_of(x: Tensor) -> Tensor:
    return from_sizes([x.size], ())
