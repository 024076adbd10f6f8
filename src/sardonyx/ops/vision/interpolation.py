"""What the operators that read between pixels share."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...errors import require
from ...symbolic.dtypes import F32, F64, I64, STRING, extremes, is_integer
from ...symbolic.expr import Expr, as_index, from_index, select
from ...symbolic.index import Index
from ...tensors.tensor import Tensor, tabulate

type Tap = tuple[Index, Expr]  # a place along one axis, and its weight

_MAX_BLENDED = 1024  # The sum is unrolled, and its length grows exponentially with the rank.


def triangle(distance: Expr) -> Expr:
    return (1 - abs(distance)).max(0)


def cubic(distance: Expr, a: float = -0.75) -> Expr:
    """Evaluate Keys's cubic kernel, factored so that it is exactly 0 at whole distances."""
    t = abs(distance)
    return select(t < 1, (t - 1) * ((t * (a + 2) - 1) * t - 1), select(t < 2, (t - 1) * (t - 2) * (t - 2) * a, 0))


def clamped(place: Expr, size: Index) -> Expr:
    """Clamp a position into an axis that is not empty. Clamping after the cast keeps even a NaN in bounds."""
    return place.cast(I64).min(from_index(size - 1)).max(0)


class Taps(NamedTuple):
    """Tables of where to read along an axis of `size` and with what weight, each of shape (taps, *points)."""

    places: Tensor
    weights: Tensor
    size: Index

    def at(self, tap: Index, point: Sequence[Index]) -> Tap:
        return as_index(self.places[tap, *point], self.size), self.weights[tap, *point]

    def around(self, point: Sequence[Index]) -> list[Tap]:
        count = self.places.shape[0]
        assert isinstance(count, int)
        return [self.at(tap, point) for tap in range(count)]


def tabulate_taps(shape: Sequence[Index], size: Index, tap: Callable[..., tuple[Expr, Expr]]) -> Taps:
    """Tabulate `place, weight = tap(number, *point)`, so that all channels share the work on coordinates."""
    return Taps(tabulate(shape, lambda *i: clamped(tap(*i)[0], size)), tabulate(shape, lambda *i: tap(*i)[1]), size)


def weighted(value: Expr, weight: Expr) -> Expr:
    """A tap of weight zero takes no part, even if it falls on an infinity or a NaN."""
    return select(weight.equals(0), 0, value * weight.cast(value.dtype))


def blend(x: Tensor, outer: Sequence[Index], taps: Sequence[Sequence[Tap]]) -> Expr:
    """Returns the weighted sum of `x[*outer, ...]` over the taps of each remaining axis."""
    if not taps:
        return x[outer]
    require(math.prod(map(len, taps)) <= _MAX_BLENDED, f"the points in each sum are past the limit of {_MAX_BLENDED}")
    first, *rest = (weighted(blend(x, [*outer, place], taps[1:]), weight) for place, weight in taps[0])
    return sum(rest, first)


def as_real(x: Tensor) -> Tensor:
    """Cast `x` to a type that can be interpolated."""
    require(x.dtype != STRING, "strings cannot be interpolated")
    if x.dtype.itemsize < 4:
        return x.cast(F32)
    return x.cast(F64) if is_integer(x.dtype) else x


def from_real(y: Tensor, dtype: np.dtype) -> Tensor:
    """Undo `as_real`. Integers are truncated towards zero, and saturate."""
    if not is_integer(dtype):
        return y.cast(dtype)
    least, greatest = extremes(dtype)
    # The nudge keeps a flat region flat, where rounding left the sum just short of a whole number.
    nudge = 1 + 4 * np.finfo(y.dtype).eps
    return (y * nudge).max(least).min(np.nextafter(y.dtype.type(greatest + 1), y.dtype.type(0))).cast(dtype)
