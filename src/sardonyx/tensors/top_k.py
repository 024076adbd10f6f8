"""The positions of the largest or smallest elements along an axis."""

import numpy as np

from ..symbolic.dtypes import I32, I64, computed_as, is_float
from ..symbolic.expr import Expr, select
from ..symbolic.index import Axis, Index
from .tensor import Tensor, points
from .views import move_axis


class TopK(Tensor):
    """For each point of `axes`, the `count` positions along `over` with the largest integer `key`, largest first."""

    def __init__(self, x: Tensor, count: Index, largest: bool) -> None:
        super().__init__((*x.shape[:-1], count), I64)
        *axes, self.over = (Axis(size) for size in x.shape)
        key = _ordered_bits(x[points([*axes, self.over])])
        self.axes, self.key, self.sources = tuple(axes), key if largest else ~key, (x,)


def _ordered_bits(x: Expr) -> Expr:
    """Returns a signed integer that sorts as `x` does. The two zeros are equal, and NaN is above everything."""
    x = x.cast(computed_as(x.dtype))
    signed = I64 if x.dtype.itemsize == 8 else I32
    if is_float(x.dtype):
        magnitude = select(x.is_nan(), np.iinfo(signed).max, abs(x).bitcast(signed))
        return select(x < 0, -magnitude, magnitude)
    return x.cast(signed) ^ np.iinfo(signed).min if x.dtype.kind == "u" and x.dtype.itemsize >= 4 else x.cast(signed)


def top_indices(x: Tensor, axis: int, k: Index, largest: bool) -> Tensor:
    """Returns sorted int64 indices, with ties going to the lower one. The axis must have at least `k` elements."""
    return move_axis(TopK(move_axis(x, axis, -1), k, largest), -1, axis)
