"""Activation functions."""

import inspect
import math
from collections.abc import Callable
from functools import partial

import ml_dtypes

from ...errors import Unsupported, require
from ...symbolic import guards
from ...symbolic.dtypes import F64, is_float
from ...symbolic.expr import Expr, select
from ...tensors.tensor import Tensor, elementwise
from ...tensors.views import reshape
from ..operands import require_shape
from ..registry import op


@op("Relu")
def relu(x: Tensor) -> Tensor:
    return x.max(0)


@op("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return elementwise(lambda v: select(v < 0, v * alpha, v), x)


@op("ThresholdedRelu", stepwise=True)
def thresholded_relu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return elementwise(lambda v: select(v > alpha, v, 0), x)


@op("PRelu")
def prelu_by_channel(x: Tensor, slope: Tensor) -> Tensor:
    by_channel = slope.rank == 1 and x.rank > 2 and guards.equal(slope.size, x.shape[1])
    return prelu(x, reshape(slope, slope.shape + (1,) * (x.rank - 2)) if by_channel else slope)


@op("PRelu", since=7)
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return elementwise(lambda v, s: select(v < 0, v * s, v), x, slope)


@op("Elu")
def elu(x: Tensor, *, alpha: float = 1) -> Tensor:
    return elementwise(lambda v: select(v < 0, v.apply("expm1") * alpha, v), x)


@op("Selu", since=6, widen=True)
def selu(x: Tensor, *, alpha: float = 1.67326319217681884765625, gamma: float = 1.05070102214813232421875) -> Tensor:
    return elu(x, alpha=alpha) * gamma


op("Selu", widen=True)(partial(selu, alpha=1.6732, gamma=1.0507))  # Before opset 6 the defaults have fewer digits.


@op("Celu")
def celu(x: Tensor, *, alpha: float = 1) -> Tensor:
    require(alpha != 0, "alpha must not be zero")
    return elementwise(lambda v: select(v < 0, (v if alpha == 1 else v / alpha).apply("expm1") * alpha, v), x)


@op("Shrink", stepwise=True)
def shrink(x: Tensor, *, bias: float = 0, lambd: float = 0.5) -> Tensor:
    def shrunk(v: Expr) -> Expr:
        real = v if is_float(v.dtype) else v.cast(F64)
        up, down = (v, v) if bias == 0 else ((real + bias).cast(v.dtype), (real - bias).cast(v.dtype))
        return select(real < -lambd, up, select(real > lambd, down, 0))

    return elementwise(shrunk, x)


@op("Sigmoid")
def sigmoid(x: Tensor) -> Tensor:
    return elementwise(lambda v: 1 / (1 + (-v).apply("exp")), x)


@op("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return elementwise(lambda v: (v * alpha + beta).min(1).max(0), x)


@op("Swish")
def swish(x: Tensor, *, alpha: float = 1) -> Tensor:
    return elementwise(lambda v: v * (1 / (1 + (v * -alpha).apply("exp"))), x)


@op("HardSwish", widen=True)
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@op("Softsign")
def softsign(x: Tensor) -> Tensor:
    return elementwise(lambda v: v / (1 + abs(v)), x)


@op("Softplus")
def softplus(x: Tensor) -> Tensor:
    return x.apply("softplus")


@op("Mish")
def mish(x: Tensor) -> Tensor:
    return elementwise(lambda v: v * v.apply("softplus").apply("tanh"), x)


@op("Gelu")
@op("Gelu", domain="com.microsoft")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    require(approximate in ("none", "tanh"), f"approximate must be 'none' or 'tanh', not {approximate!r}")
    if approximate == "none":
        return elementwise(lambda v: v * v.apply("normal_cdf"), x)
    slope = -2 * math.sqrt(2 / math.pi)  # (1 + tanh(u)) / 2 is the sigmoid of 2u, which does not cancel
    return elementwise(lambda v: v / (1 + (v * (v * v * (0.044715 * slope) + slope)).apply("exp")), x)


@op("SwiGLU", widen=True)
def swiglu(gate: Tensor, value: Tensor, *, alpha: float = 1) -> Tensor:
    require_shape(value, gate.shape, "its second input")
    return swish(gate, alpha=alpha) * value


@op("GeGLU", widen=True)
def geglu(gate: Tensor, value: Tensor, *, approximate: str = "none") -> Tensor:
    require_shape(value, gate.shape, "its second input")
    return gelu(gate, approximate=approximate) * value


@op("Clip")
def clip_by_attributes(x: Tensor, *, min: float = -3.4028234663852886e38, max: float = 3.4028234663852886e38) -> Tensor:  # noqa: A002
    return elementwise(lambda v: v.max(min).min(max), x)


@op("Clip", since=11)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    """A missing bound is the type's largest finite value, so an infinity does not pass."""
    largest = float(ml_dtypes.finfo(x.dtype).max) if is_float(x.dtype) else None
    for function, bound, sign in ("max", low, -1), ("min", high, 1):
        if bound is not None:
            x = x.apply(function, reshape(bound, ()))
        elif largest is not None:
            x = x.apply(function, sign * largest)
    return x


@op("BiasGelu", domain="com.microsoft", widen=True)
def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return gelu(x + bias)


@op("FastGelu", domain="com.microsoft", widen=True)
def fast_gelu(x: Tensor, bias: Tensor | None = None) -> Tensor:
    return gelu(x if bias is None else x + bias, approximate="tanh")


op("QuickGelu", domain="com.microsoft")(partial(swish, alpha=1.702))


def _affine(x: Tensor, *, alpha: float = 1, beta: float = 0) -> Tensor:
    return x * alpha + beta


def _scaled_tanh(x: Tensor, *, alpha: float = 1, beta: float = 1) -> Tensor:
    return (x * beta).apply("tanh") * alpha


RECURRENT_ACTIVATIONS: dict[str, Callable[..., Tensor]] = {
    "Affine": _affine,
    "Elu": elu,
    "HardSigmoid": hard_sigmoid,
    "LeakyRelu": leaky_relu,
    "Relu": relu,
    "ScaledTanh": _scaled_tanh,
    "Sigmoid": sigmoid,
    "Softplus": softplus,
    "Softsign": softsign,
    "Tanh": lambda x: x.apply("tanh"),
    "ThresholdedRelu": thresholded_relu,
}
_FUSED = RECURRENT_ACTIVATIONS | {"": lambda x: x, "Clip": clip_by_attributes, "HardSwish": hard_swish, "Selu": selu}


def fused_activation(name: str) -> tuple[Callable[..., Tensor], list[str]]:
    """Returns the activation that a FusedConv or FusedGemm names, and the names of its attributes in order."""
    if name not in _FUSED:
        raise Unsupported(f"the activation {name!r} is not supported")
    return _FUSED[name], list(inspect.signature(_FUSED[name]).parameters)[1:]
