"""Convolution."""

from collections.abc import Callable, Sequence

from ...errors import Unsupported
from ...symbolic.expr import require
from ...tensors.codes import coded, decoded_convolution
from ...tensors.contraction import Window, convolve
from ...tensors.tensor import Tensor, broadcastable
from ..math.activations import clip_by_attributes, hard_sigmoid, hard_swish, leaky_relu, relu, sigmoid
from ..registry import op
from .windows import kernel_of, sliding_window


def window_of(
    x: Tensor,
    weights: Tensor,
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Window:
    return sliding_window(x.shape[2:], kernel_of(weights, kernel_shape), auto_pad, pads, strides, dilations)[0]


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
    window = window_of(x, weights, auto_pad, dilations, kernel_shape, pads, strides)
    y = decoded_convolution(coded(x), coded(weights), bias, window, group)
    return convolve(x, weights, bias, window, group) if y is None else y


# Each with the names of its parameters, in order.
_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], tuple[str, ...]]] = {
    "": (lambda y: y, ()),
    "Relu": (relu, ()),
    "Tanh": (lambda y: y.apply("tanh"), ()),
    "Sigmoid": (sigmoid, ()),
    "LeakyRelu": (leaky_relu, ("alpha",)),
    "Clip": (clip_by_attributes, ("min", "max")),
    "HardSigmoid": (hard_sigmoid, ("alpha", "beta")),
    "HardSwish": (hard_swish, ()),
}


@op("FusedConv", domain="com.microsoft", widen=True)
def fused_conv(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] | None = None,
    group: int = 1,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    if activation not in _ACTIVATIONS:
        raise Unsupported(f"the activation {activation!r} is not supported")
    function, names = _ACTIVATIONS[activation]
    require(len(activation_params) >= len(names), f"{activation} needs {len(names)} activation_params")
    y = convolve(x, weights, bias, window_of(x, weights, auto_pad, dilations, kernel_shape, pads, strides), group)
    y = y if residual is None else y + broadcastable(residual, y.shape)
    return function(y, **dict(zip(names, activation_params, strict=False)))
