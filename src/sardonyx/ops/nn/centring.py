"""Subtracting a mean so that equal values give exactly 0, since a normalisation would magnify any rounding."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...symbolic import guards
from ...symbolic.expr import Expr, from_index, select
from ...symbolic.index import product
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, elementwise, tabulate
from ...tensors.views import full


def mean_of(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """The mean of no elements is 0, as in ONNX Runtime."""
    count = from_index(product(x.shape[axis] for axis in axes)).max(1)
    return elementwise(lambda total: total / count.cast(total.dtype), reduce_axes(x, "add", axes, keep))


def pivot_of(x: Tensor, axes: Sequence[int]) -> Tensor:
    """Estimate an offset that the elements along `axes` share. A median of 0 and two samples ignores one outlier."""
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if any(guards.equal(x.shape[axis], 0) for axis in axes):
        return full(shape, 0, x.dtype)

    def median(*i: int) -> Expr:
        first, middle = x[i], x[[x.shape[axis] // 2 if axis in axes else place for axis, place in enumerate(i)]]
        pivot = first.min(middle).max(first.max(middle).min(0))
        return select(abs(pivot) < math.inf, pivot, 0)

    return tabulate(shape, median)


class Centre(NamedTuple):
    """A mean held as the sum of two parts, which keeps the digits that adding them would round away."""

    pivot: Tensor
    offset: Tensor

    def mean(self) -> Tensor:
        return self.pivot + self.offset

    def distances(self, x: Tensor) -> Tensor:
        return elementwise(lambda value, pivot, offset: value - pivot - offset, x, *self)

    def variance(self, x: Tensor, average: Callable[[Tensor], Tensor]) -> Tensor:
        """Take the variance about the rounded mean and then correct it, which saves a subtraction for each element."""

        def square(value: Expr, pivot: Expr, offset: Expr) -> Expr:
            distance = value - (pivot + offset)
            return distance * distance

        def corrected(squares: Expr, pivot: Expr, offset: Expr) -> Expr:
            rounding = pivot + offset - pivot - offset
            return (squares - rounding * rounding).max(0)

        return elementwise(corrected, average(elementwise(square, x, *self)), *self)


def centre_of(x: Tensor, axes: Sequence[int]) -> Centre:
    pivot = pivot_of(x, axes)
    return Centre(pivot, mean_of(x - pivot, axes))


def remembered_mean(x: Tensor, axes: Sequence[int], keep: bool = True) -> Tensor:
    """Returns `mean_of`, marked so that `subtract_own_mean` recognises it in a normalisation that is spelled out."""
    mean = mean_of(x, axes, keep)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    distances = functools.cache(lambda: centre_of(x, axes).distances(x))
    mean.centring = lambda other, broadcast: distances() if other is x and broadcast == shape else None
    return mean


def subtract_own_mean(x: Tensor, mean: Tensor) -> Tensor | None:
    """Returns an accurate `x - mean` if `mean` is the `remembered_mean` of `x`, and otherwise None."""
    wide, source = (y if y.unrounded is None else y.unrounded for y in (x, mean))
    while source.centring is None and source.unreshaped is not None:
        source = source.unreshaped
    if source.centring is None:
        return None
    distances = source.centring(wide, (1,) * (x.rank - mean.rank) + mean.shape)
    return distances if distances is None or wide is x else distances.narrowed(x.dtype)
