"""Convolution."""

from collections.abc import Sequence

from ..plan import guards
from ..plan.contraction import convolve
from ..plan.expr import require
from ..plan.tensor import Tensor
from .registry import op
from .windows import sliding_window


@op("Conv")
def conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    kernel = [guards.fixed(size) for size in weights.shape[2:]]
    require(
        list(kernel_shape or kernel) == kernel,
        f"kernel_shape {kernel_shape} disagrees with weights of shape {guards.show(weights.shape)}",
    )
    window, _ = sliding_window(x.shape[2:], kernel, auto_pad, pads, strides, dilations)
    return convolve(x, weights, bias, window, group)
