"""Convolution."""

from collections.abc import Sequence
from typing import Any

from ...errors import require
from ...tensors.codes import coded, decoded_convolution
from ...tensors.contraction import Window, convolve
from ...tensors.tensor import Tensor
from ..math.activations import fused_activation
from ..operands import plus
from ..registry import forwards, op
from .windows import kernel_of, sliding_window


@forwards(sliding_window)
def window_of(x: Tensor, weights: Tensor, *, kernel_shape: Sequence[int] | None = None, **attributes: Any) -> Window:
    return sliding_window(x.shape[2:], kernel_of(weights, kernel_shape), **attributes)[0]


@op("Conv")
@forwards(window_of)
def conv(x: Tensor, weights: Tensor, bias: Tensor | None = None, *, group: int = 1, **attributes: Any) -> Tensor:
    window = window_of(x, weights, **attributes)
    y = decoded_convolution(coded(x), coded(weights), bias, window, group)
    return convolve(x, weights, bias, window, group) if y is None else y


@op("FusedConv", domain="com.microsoft", widen=True)
@forwards(window_of)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    group: int = 1,
    **attributes: Any,
) -> Tensor:
    function, names = fused_activation(activation)
    require(len(activation_params) >= len(names), f"{activation} needs {len(names)} activation_params")
    y = plus(convolve(x, weights, bias, window_of(x, weights, **attributes), group), residual)
    return function(y, **dict(zip(names, activation_params, strict=False)))
