"""Tensors made from attributes and sizes."""

from typing import Any

import numpy as np

from ...errors import require
from ...graph.tensors import dtype_of
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, HALVES, I64, STRING, is_integer
from ...symbolic.expr import below, from_index
from ...symbolic.index import ceil_div
from ...tensors.conversions import converted
from ...tensors.tensor import MAX_BYTES, Constant, Table, Tensor, from_sizes, tabulate
from ...tensors.views import full, reshape
from ..registry import op
from ..tracer import Tracer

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


@op("EyeLike")
def eye_like(x: Tensor, *, dtype: int | None = None, k: int = 0) -> Tensor:
    require(x.rank == 2, f"its input must be a matrix, not of rank {x.rank}")
    wanted = x.dtype if dtype is None else dtype_of(dtype)
    return tabulate(x.shape, lambda i, j: converted(below(i + k, j + 1) & below(j, i + k + 1), wanted))


@op("Range")
def range_(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = 1, tracer: Tracer) -> Any:
    bounds = start, limit, delta
    if all(isinstance(x, Tensor) and (is_integer(x.dtype) or x.is_constant or isinstance(x, Table)) for x in bounds):
        return _range(*bounds, stash_type)
    # Compiling would specialise the program on the value of each float, so NumPy computes the range.
    return tracer.call(range_of_arrays, bounds, 1, stash_type=stash_type)[0]


def range_of_arrays(*bounds: np.ndarray, stash_type: int) -> np.ndarray:
    start, limit, delta = map(Constant, bounds)
    return _range(start, limit, delta, stash_type).value()


def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int) -> Tensor:
    dtype = start.dtype
    require(dtype == limit.dtype == delta.dtype, "start, limit and delta must have one type")
    require(all(guards.equal(x.size, 1) for x in (start, limit, delta)), "start, limit and delta must be scalars")
    if is_integer(dtype):
        [first], [last], step = start.sizes(), limit.sizes(), guards.fixed(delta.sizes()[0])
        require(step != 0, "delta must not be zero")
        count = ceil_div(last - first if step > 0 else first - last, abs(step))
        return tabulate([count if guards.less(0, count) else 0], lambda i: from_index(first + i * step, dtype))
    wide = dtype_of(stash_type) if dtype in HALVES else dtype
    start, limit, delta = (reshape(x, ()).cast(wide) for x in (start, limit, delta))
    steps = ((limit - start).cast(F64) / delta.cast(F64)).apply("ceil")
    require(
        guards.equal((abs(steps) < np.inf).cast(I64).sizes()[0], 1), "its inputs must be finite, and delta not zero"
    )
    [count] = steps.max(0).min(MAX_BYTES).cast(I64).sizes()
    return tabulate([count], lambda i: (start[()] + from_index(i, wide) * delta[()]).cast(dtype))
