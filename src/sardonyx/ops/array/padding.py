"""Operators that put a filler around, or in place of, part of a tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...errors import InvalidGraph, axis_of, require
from ...symbolic import guards
from ...symbolic.dtypes import I64, STRING
from ...symbolic.expr import Expr, below, branch, const, from_index, select
from ...symbolic.index import Index, minimum
from ...tensors import views
from ...tensors.tensor import Tensor, tabulate
from ...tensors.views import axes_of, replaced
from ..operands import integers, scalar, single_size
from ..registry import op


def _zero(dtype: np.dtype) -> Expr:
    return const("" if dtype == STRING else 0, dtype)


def _pad(x: Tensor, pads: Sequence[Index], axes: Sequence[int] | None, mode: str, fill: Any) -> Tensor:
    if mode not in ("constant", "edge", "reflect", "wrap"):
        raise InvalidGraph(f"the mode must be constant, edge, reflect or wrap, not {mode!r}")
    axes = axes_of(range(x.rank) if axes is None else axes, x.rank)
    require(len(pads) == 2 * len(axes), f"{len(axes)} axes need {2 * len(axes)} pads, not {len(pads)}")
    before: list[Index] = [0] * x.rank
    after: list[Index] = [0] * x.rank
    for place, axis in enumerate(axes):
        before[axis], after[axis] = pads[place], pads[place + len(axes)]
    if mode == "constant":
        return views.pad(x, before, after, fill)
    for axis in axes:
        x = _extend(x, axis, before[axis], after[axis], mode)
    return x


def _extend(x: Tensor, axis: int, before: Index, after: Index, mode: str) -> Tensor:
    """Pad one axis with its own elements. Negative amounts crop it first."""
    front, back = (-amount if guards.less(amount, 0) else 0 for amount in (before, after))
    size, before, after = x.shape[axis] - front - back, before + front, after + back
    require(not guards.less(size, 0), f"cannot crop more than all of axis {axis} of {guards.show(x.shape)}")
    x = views.section(x, axis, front, size)
    if before + after == 0 or guards.equal(size, 0):
        require(guards.equal(before + after, 0), f"the mode {mode!r} cannot pad axis {axis}, which is empty")
        return x

    def outside(place: Index, amount: Index, in_front: bool) -> Index:
        last = size - 1
        if mode == "edge" or guards.equal(size, 1):
            return 0 if in_front else last
        if mode == "wrap":
            if guards.less(size, amount):
                return place % size
            return place + size if in_front else place - size
        if guards.less(amount, size):
            return -place if in_front else 2 * last - place
        return minimum(place % (2 * last), -place % (2 * last))

    def element(*i: Index) -> Expr:
        place = i[axis] - before
        head, middle, tail = (
            x[replaced(i, axis, source)]
            for source in (outside(place, before, True), place, outside(place, after, False))
        )
        return branch(below(place, 0), head, branch(below(place, size), middle, tail))

    return tabulate(replaced(x.shape, axis, before + size + after), element)


@op("Pad", since=2)
def pad_by_attributes(x: Tensor, *, pads: Sequence[int], mode: str = "constant", value: float = 0) -> Tensor:
    return _pad(x, pads, None, mode, value)


@op("Pad", since=11)
def pad(
    x: Tensor, pads: Tensor, value: Tensor | None = None, axes: Tensor | None = None, *, mode: str = "constant"
) -> Tensor:
    fill = _zero(x.dtype) if value is None or mode != "constant" else scalar(value, "the constant value")
    return _pad(x, pads.sizes(), integers(axes), mode, fill)


@op("CenterCropPad", since=18)
def center_crop_pad(x: Tensor, shape: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    axes, sizes = axes_of(range(x.rank) if axes is None else axes, x.rank), shape.sizes()
    require(len(sizes) == len(axes), f"{len(axes)} axes need as many sizes, not {len(sizes)}")
    gaps = [size - x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
    before = [-(-gap // 2) if guards.less(gap, 0) else gap // 2 for gap in gaps]
    after = [gap - amount for gap, amount in zip(gaps, before, strict=True)]
    return _pad(x, before + after, axes, "constant", _zero(x.dtype))


@op("Trilu", since=14)
def trilu(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    require(x.rank >= 2, f"its input must have rank 2 or more, not {x.rank}")
    limit = const(0, I64) if k is None else scalar(k, "k").cast(I64)

    def element(*i: Index) -> Expr:
        diagonal = from_index(i[-1] - i[-2])
        return select(diagonal >= limit if upper else diagonal <= limit, x[i], _zero(x.dtype))

    return tabulate(x.shape, element)


@op("OneHot", since=9)
def one_hot_9(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    axis, classes = axis_of(axis, indices.rank + 1), single_size(depth, "the depth")
    require(guards.equal(values.size, 2), f"the values must be [off, on], not of shape {guards.show(values.shape)}")
    values = views.reshape(values, [2])

    def element(*i: Index) -> Expr:
        return select(indices[replaced(i, axis)].cast(I64).equals(from_index(i[axis])), values[1], values[0])

    return tabulate((*indices.shape[:axis], classes, *indices.shape[axis:]), element)


@op("OneHot", since=11)
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    classes, given = single_size(depth, "the depth"), indices.cast(I64)
    from_front = tabulate(given.shape, lambda *i: select(given[i] < 0, given[i] + classes, given[i]))
    return one_hot_9(from_front, depth, values, axis=axis)
