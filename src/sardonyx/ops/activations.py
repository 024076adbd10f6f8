"""Activation functions."""

import math

from ..plan.expr import require, select
from ..plan.tensor import Tensor, elementwise
from ..plan.views import reshape
from .registry import op


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return x.max(0)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: select(v < 0, v * alpha, v), x)


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return elementwise(lambda v, s: select(v < 0, v * s, v), x, slope)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return elementwise(lambda v: 1 / (1 + (-v).apply("exp")), x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: (v * alpha + beta).min(1).max(0), x)


@op("HardSwish", widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.apply("softplus")


@op("Mish")
def mish(x: Tensor) -> Tensor:
    return elementwise(lambda v: v * v.apply("softplus").apply("tanh"), x)


@op("Gelu", widen=True)
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "none":
        return elementwise(lambda v: v * 0.5 * (1 + (v * 0.5**0.5).apply("erf")), x)
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel
    return elementwise(lambda v: v / (1 + (v * (v * v * (0.044715 * slope) + slope)).apply("exp")), x)


@op("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38) -> Tensor:  # noqa: A002
    return elementwise(lambda v: v.max(min).min(max), x)


@op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    x = x if low is None else x.max(reshape(low, ()))
    return x if high is None else x.min(reshape(high, ()))
