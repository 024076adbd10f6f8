"""The geometry that convolution and pooling share."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ...errors import InvalidArgument, Unsupported, require
from ...symbolic import guards
from ...symbolic.index import Index, ceil_div, maximum, minimum
from ...tensors.contraction import Window
from ...tensors.tensor import Tensor
from ..registry import forwards

LARGEST_WINDOW = 2**31 - 1  # This limits the number of taps, and the span, stride and padding along each axis.


class WindowAxis(NamedTuple):
    """A window's attributes along one axis."""

    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


def window_axes(
    rank: int,
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    *,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> list[WindowAxis]:
    """Check a window's attributes and fill in their defaults. With `auto_pad`, the padding is left at 0."""
    if auto_pad not in ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise Unsupported(f"auto_pad {auto_pad!r} is not supported")
    require(rank > 0, "its input must have a batch, channels and at least one more axis")
    strides, dilations = strides or [1] * rank, dilations or [1] * rank
    pads = pads if pads and auto_pad in ("NOTSET", "") else [0] * 2 * rank
    require(
        len(kernel) == len(strides) == len(dilations) == len(pads) / 2 == rank, f"its window does not have {rank} axes"
    )
    require(
        min(*kernel, *strides, *dilations) > 0 and min(pads) >= 0,
        "its kernel, strides and dilations must be positive, and no pad negative",
    )
    axes = list(map(WindowAxis, kernel, strides, dilations, pads[:rank], pads[rank:]))
    require(
        max(math.prod(kernel), *strides, *dilations, *pads, *(axis.span for axis in axes)) <= LARGEST_WINDOW,
        f"its kernel, strides, dilations or pads are past the limit of {LARGEST_WINDOW}",
    )
    return axes


def kernel_of(weights: Tensor, kernel_shape: Sequence[int] | None) -> list[int]:
    kernel = [guards.fixed(size) for size in weights.shape[2:]]
    require(
        list(kernel_shape or kernel) == kernel,
        f"kernel_shape {kernel_shape} disagrees with weights of shape {guards.show(weights.shape)}",
    )
    return kernel


@forwards(window_axes)
def sliding_window(
    space: Sequence[Index],
    kernel: Sequence[int],
    ceil_mode: int = 0,
    pooling: bool = False,
    *,
    auto_pad: str = "NOTSET",
    **attributes: Any,
) -> tuple[Window, list[Index]]:
    """Returns the window over an input of these spatial sizes, and the padding at the end of each axis.

    A `pooling` window may be larger than its input, as in ONNX Runtime, whose division rounds towards zero: an excess
    of less than one stride gives one position, and of less than two gives none.
    """
    axes = window_axes(len(space), kernel, auto_pad, **attributes)
    rows, after = [], []
    for size, axis in zip(space, axes, strict=True):
        before: Index = axis.before
        padding: Index = axis.before + axis.after
        if auto_pad.startswith("SAME"):
            count = ceil_div(size, axis.stride)
            padding = maximum((count - 1) * axis.stride + axis.span - size, 0)
            before = (padding + (auto_pad == "SAME_LOWER")) // 2
        else:
            room = size + padding - axis.span
            count = room // axis.stride + 1
            if ceil_mode or (pooling and guards.less(room, 0)):  # No window may start in the end padding.
                count = minimum(ceil_div(room, axis.stride) + 1, ceil_div(size + before, axis.stride))
            if guards.less(count, 0 if pooling else 1) and not guards.equal(size, 0):
                raise InvalidArgument(f"a window of {list(kernel)} does not fit in an input of {guards.show(space)}")
        rows.append((axis.taps, axis.stride, axis.dilation, before, 0 if guards.less(count, 0) else count))
        after.append(padding - before)
    return Window(*zip(*rows, strict=True)), after
