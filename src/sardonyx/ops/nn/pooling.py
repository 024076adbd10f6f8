"""Pooling."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import I32, is_float
from ...symbolic.expr import Expr, as_index, branch, check, from_index, select, within
from ...symbolic.index import Index, ceil_div, dense_strides, flatten, maximum, minimum, product, unflatten
from ...tensors.codes import coded
from ...tensors.contraction import Window, pool
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, reduce, tabulate
from ...tensors.updates import update
from ...tensors.views import full, reshape
from ..array.indexing import locate
from ..math.quantization import keeps_order
from ..operands import require_shape
from ..registry import forwards, op
from .centring import remembered_mean
from .windows import sliding_window, window_axes


@op("MaxPool")
@forwards(sliding_window)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    outputs: int,
    ceil_mode: int = 0,
    storage_order: int = 0,
    **attributes: Any,
) -> Tensor | tuple[Tensor, Tensor]:
    window, _ = sliding_window(x.shape[2:], kernel_shape, ceil_mode, pooling=True, **attributes)
    if outputs == 1 and (known := coded(x)) is not None and keeps_order(known):
        return replace(known, codes=pool(known.codes, "max", window)).real()
    largest = pool(x, "max", window)
    y = _finite_on_padding(largest, x, window)
    return (y, _places_of(largest, x, window, storage_order)) if outputs > 1 else y


def _finite_on_padding(largest: Tensor, x: Tensor, window: Window) -> Tensor:
    """A dilated window may hit only padding. ONNX Runtime then gives the lowest finite number, not -inf."""
    space = x.shape[2:]
    straddles = any(d > 1 and guards.less(size, d) for size, d in zip(space, window.dilations, strict=True))
    if not straddles or not is_float(x.dtype):
        return largest
    limits, least = [(0, size) for size in space], float(ml_dtypes.finfo(x.dtype).min)
    return tabulate(largest.shape, lambda *i: select(_taps_within(window, i[2:], limits) > 0, largest[i], least))


def _places_of(largest: Tensor, x: Tensor, window: Window, column_major: int) -> Tensor:
    """Returns the flat index in `x` of each window's first largest element, or -1 if it hits only padding."""
    space, last = x.shape[2:], window.taps - 1

    def candidate(i: list[Index], tap: list[Index]) -> Expr:
        source = window.source(i[2:], tap)
        value, number = x[*i[:2], *source], from_index(flatten(tap, dense_strides(window.kernel)), I32)
        return branch(within(source, space), select(value.equals(largest[i]) | value.is_nan(), number, last), last)

    winners = reduce(largest.shape, window.kernel, "min", candidate)
    steps = dense_strides(space[::-1])[::-1] if column_major else dense_strides(space)

    def place(n: Index, c: Index, *position: Index) -> Expr:
        winner = as_index(winners[n, c, *position], window.taps)
        source = window.source(position, unflatten(winner, window.kernel))
        flat = (n * x.shape[1] + c) * product(space) + flatten(source, steps)
        return select(within(source, space), from_index(flat), -1)

    return tabulate(largest.shape, place)


@op("MaxUnpool", since=9)
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    axes = window_axes(x.rank - 2, kernel_shape, pads=pads, strides=strides)
    space = [(size - 1) * s.stride + s.taps - s.before - s.after for size, s in zip(x.shape[2:], axes, strict=True)]
    zeros = full([*x.shape[:2], *space] if output_shape is None else output_shape.sizes(), 0, x.dtype)
    message = "an index is out of range for the output"
    require(zeros.rank == x.rank, f"output_shape must have {x.rank} sizes")
    require_shape(indices, x.shape, "the indices")
    require(guards.less(0, zeros.size) or guards.equal(x.size, 0), message)

    def step(_: Tensor, i: list[Index]) -> tuple[list[Index], Expr]:
        place, valid = locate([indices[i]], [zeros.size])
        return place, check(x[i], valid & (indices[i] >= 0), message)

    return reshape(update(full([zeros.size], 0, x.dtype), x.shape, range(x.rank), step), zeros.shape)


@op("AveragePool", widen=True)
@forwards(sliding_window)
def average_pool(
    x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, count_include_pad: int = 0, **attributes: Any
) -> Tensor:
    window, after = sliding_window(x.shape[2:], kernel_shape, ceil_mode, pooling=True, **attributes)
    limits = [
        (-a, size + b) if count_include_pad else (0, size)
        for a, size, b in zip(window.before, x.shape[2:], after, strict=True)
    ]
    sums = pool(x, "add", window)
    return tabulate(sums.shape, lambda *i: sums[i] / _taps_within(window, i[2:], limits).max(1).cast(x.dtype))


def _taps_within(window: Window, position: Sequence[Index], limits: Sequence[tuple[Index, Index]]) -> Expr:
    firsts = window.source(position, [0] * len(position))
    axes = zip(firsts, limits, window.kernel, window.dilations, strict=True)
    return from_index(
        product(
            maximum(minimum(taps, ceil_div(high - first, d)) - maximum(0, ceil_div(low - first, d)), 0)
            for first, (low, high), taps, d in axes
        )
    )


def _powers(x: Tensor, p: float) -> Tensor:
    require(p > 0, f"p must be positive, not {p}")
    return abs(x) if p == 1 else x * x if p == 2 else abs(x).apply("pow", p)


def _root(x: Tensor, p: float) -> Tensor:
    return x if p == 1 else x.apply("sqrt") if p == 2 else x.apply("pow", 1 / p)


@op("LpPool", widen=True)
@forwards(sliding_window)
def lp_pool(x: Tensor, *, kernel_shape: Sequence[int], ceil_mode: int = 0, p: float = 2, **attributes: Any) -> Tensor:
    window, _ = sliding_window(x.shape[2:], kernel_shape, ceil_mode, pooling=True, **attributes)
    return _root(pool(_powers(x, p), "add", window), p)


@op("GlobalLpPool", widen=True)
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    return _root(reduce_axes(_powers(x, p), "add", range(2, x.rank)), p)


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Tensor) -> Tensor:
    return remembered_mean(x, range(2, x.rank))


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes(x, "max", range(2, x.rank))
