"""Reading and checking the inputs of a node."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import require
from ..symbolic import guards
from ..symbolic.dtypes import I64, is_integer
from ..symbolic.expr import Expr
from ..symbolic.index import Index
from ..tensors.tensor import Tensor, broadcastable


def integers(x: Tensor | None) -> list[int] | None:
    """Read an input as compile-time integers, such as the axes that an earlier opset had as an attribute."""
    return None if x is None else [guards.fixed(size) for size in x.sizes()]


def scalar(x: Tensor, name: str) -> Expr:
    """Returns the only element of an input, whatever its rank."""
    require(guards.equal(x.size, 1), f"{name} must be a single value, not of shape {guards.show(x.shape)}")
    return x[[0] * x.rank]


def single_size(x: Tensor, name: str) -> Index:
    """Returns the only element of an input as a size."""
    scalar(x, name)
    return (x if is_integer(x.dtype) else x.cast(I64)).sizes()[0]


def item(x: np.ndarray, name: str) -> Any:
    """Returns the only element of an array, for a host function."""
    require(x.size == 1, f"{name} must be a single value, not of shape {list(x.shape)}")
    return x.item()


def require_shape(x: Tensor | None, shape: Sequence[Index], name: str) -> None:
    """An omitted input passes the check."""
    if x is not None:
        fits = guards.same_shape(x.shape, shape)
        require(fits, f"{name} must have shape {guards.show(shape)}, not {guards.show(x.shape)}")


def plus(x: Tensor, addend: Tensor | None) -> Tensor:
    """Add an optional input, such as a bias, which must broadcast to the shape of `x`."""
    return x if addend is None else x + broadcastable(addend, x.shape)
