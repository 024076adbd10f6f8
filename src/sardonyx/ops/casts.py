"""Conversion between element types."""

from ..graph.tensors import dtype_of
from ..plan.tensor import Tensor
from .registry import op


@op("Cast", since=6)
def cast(x: Tensor, *, to: int) -> Tensor:
    return x.cast(dtype_of(to))


@op("CastLike")
def cast_like(x: Tensor, like: Tensor) -> Tensor:
    return x.cast(like.dtype)
