"""Pooling."""

from collections.abc import Sequence

from ..errors import Unsupported
from ..plan.contraction import Window, pool
from ..plan.expr import Expr, from_index
from ..plan.index import Index, ceil_div, maximum, minimum, product
from ..plan.reductions import reduce_axes
from ..plan.tensor import Tensor, tabulate
from .registry import op
from .windows import sliding_window


@op("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    outputs: int,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    storage_order: int = 0,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if outputs > 1:
        raise Unsupported("the Indices output is not supported")
    return pool(x, "max", sliding_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)[0])


@op("AveragePool", widen=True)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    window, after = sliding_window(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations, ceil_mode)
    limits = [
        (-a, size + b) if count_include_pad else (0, size)
        for a, size, b in zip(window.before, x.shape[2:], after, strict=True)
    ]
    sums = pool(x, "add", window)
    return tabulate(sums.shape, lambda *i: sums[i] / _taps_within(window, i[2:], limits).cast(x.dtype))


def _taps_within(window: Window, position: Sequence[Index], limits: Sequence[tuple[Index, Index]]) -> Expr:
    firsts = window.source(position, [0] * len(position))
    axes = zip(firsts, limits, window.kernel, window.dilations, strict=True)
    return from_index(
        product(
            minimum(taps, ceil_div(high - first, d)) - maximum(0, ceil_div(low - first, d))
            for first, (low, high), taps, d in axes
        )
    )


@op("GlobalAveragePool", widen=True)
def global_average_pool(x: Tensor) -> Tensor:
    return reduce_axes(x, "add", range(2, x.rank)) / product(x.shape[2:])


@op("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return reduce_axes(x, "max", range(2, x.rank))
