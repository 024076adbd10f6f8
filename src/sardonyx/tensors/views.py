"""Tensors that only move elements. Fusion turns them into address arithmetic, so they cost no copy."""

import itertools
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ..errors import InvalidArgument, InvalidGraph, axis_of, require
from ..symbolic import guards
from ..symbolic.expr import Expr, branch, const, within
from ..symbolic.index import Index, bounds, dense_strides, flatten, hint, product, unflatten
from .tensor import Constant, Tensor, broadcast_shapes, broadcastable, piecewise, tabulate


def axes_of(axes: Iterable[int], rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in axes]
    require(len(set(result)) == len(result), f"the axes {result} repeat")
    return result


def replaced(items: Sequence[Index], axis: int, *new: Index) -> tuple[Index, ...]:
    """Returns a shape or a list of indices with the item at `axis` replaced by `new`."""
    return (*items[:axis], *new, *items[axis + 1 :])


def full(shape: Iterable[Index], value: Any, dtype: np.dtype) -> Tensor:
    return tabulate(shape, lambda *_: const(value, dtype))


def transpose(x: Tensor, order: Sequence[int]) -> Tensor:
    require(sorted(order) == list(range(x.rank)), f"{list(order)} is not a permutation of {x.rank} axes")
    if list(order) == sorted(order):
        return x
    return tabulate((x.shape[axis] for axis in order), lambda *i: x[[i[order.index(axis)] for axis in range(x.rank)]])


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = list(range(x.rank))
    order.insert(axis_of(destination, x.rank), order.pop(axis_of(source, x.rank)))
    return transpose(x, order)


def reshape(x: Tensor, shape: Sequence[Index]) -> Tensor:
    if tuple(shape) == x.shape:
        return x
    if not guards.equal(x.size, product(shape)) or any(guards.less(size, 0) for size in shape):
        raise InvalidArgument(f"cannot reshape {guards.show(x.shape)} to {guards.show(shape)}")
    if isinstance(x, Constant) and all(isinstance(size, int) for size in shape):
        return Constant(x.array.reshape([hint(size) for size in shape]))

    def element(*indices: Index) -> Expr:
        source: list[Index] = []
        for old, new in _matching_runs(x.shape, shape):
            source += unflatten(flatten(indices[new], dense_strides(shape[new])), x.shape[old])
        return x[source]

    result = tabulate(shape, element)
    result.unreshaped = None if result.is_constant else x
    return result


def _matching_runs(old: Sequence[Index], new: Sequence[Index]) -> list[tuple[slice, slice]]:
    """Cut two shapes into runs of equal size, so that division is needed only inside a run."""
    starts = {product(new[:j]): j for j in range(len(new))}
    cuts = [(0, 0)]
    for i in range(1, len(old)):
        j = starts.get(product(old[:i]))
        if j is not None and j >= cuts[-1][1]:
            cuts.append((i, j))
    return [(slice(a, c), slice(b, d)) for (a, b), (c, d) in itertools.pairwise([*cuts, (len(old), len(new))])]


def expand(x: Tensor, shape: Sequence[Index]) -> Tensor:
    shape = broadcast_shapes(x.shape, shape)
    fitted = broadcastable(x, shape)
    return x if shape == x.shape else tabulate(shape, lambda *i: fitted.broadcast_at(i))


def section(x: Tensor, axis: int, start: Index, count: Index, step: Index = 1) -> Tensor:
    """Slice `count` elements along `axis`. The caller has checked that they exist."""
    if (start, count, step) == (0, x.shape[axis], 1):
        return x
    return tabulate(replaced(x.shape, axis, count), lambda *i: x[replaced(i, axis, start + i[axis] * step)])


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    first = parts[0]
    axis = axis_of(axis, first.rank)
    for part in parts:
        if part.dtype != first.dtype:
            raise InvalidGraph(f"cannot join {first.dtype} and {part.dtype}")
        if part.rank != first.rank or not guards.same_shape(replaced(part.shape, axis), replaced(first.shape, axis)):
            shapes = f"{guards.show(first.shape)} and {guards.show(part.shape)}"
            raise InvalidArgument(f"cannot join {shapes} along axis {axis}")
    parts = [part for part in parts if part.shape[axis] != 0] or [first]
    if len(parts) == 1:
        return parts[0]
    if all(isinstance(part, Constant) for part in parts):
        return Constant(np.concatenate([part.value() for part in parts], axis))
    *starts, total = itertools.accumulate((part.shape[axis] for part in parts), initial=0)

    def read(part: Tensor, indices: Sequence[Index], position: Index) -> Expr:
        return part[replaced(indices, axis, position)]

    return tabulate(
        replaced(first.shape, axis, total),
        lambda *i: piecewise(i[axis], starts, [partial(read, part, i) for part in parts]),
    )


def padded_at(x: Tensor, indices: Sequence[Index], fill: Any) -> Expr:
    """Returns the element at `indices`, or `fill` where they lie outside `x`."""
    return branch(within(indices, x.shape), x[indices], fill)


def pad(x: Tensor, before: Sequence[Index], after: Sequence[Index], fill: Any) -> Tensor:
    """Surround `x` with `fill`. Negative amounts crop."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    shape = [a + size + b for a, size, b in zip(before, x.shape, after, strict=True)]
    padded = tabulate(shape, lambda *i: padded_at(x, [j - a for j, a in zip(i, before, strict=True)], fill))
    is_zero = fill.op == "const" and fill.detail == 0 if isinstance(fill, Expr) else fill == 0
    if is_zero and all(bounds(amount)[0] >= 0 for amount in (*before, *after)):
        padded.unpadded = x, tuple(before)
    return padded


def pad_end(x: Tensor, axis: int, count: Index, fill: Any = 0) -> Tensor:
    none = [0] * x.rank
    return pad(x, none, replaced(none, axis % x.rank, count), fill)
