"""Normalisations and Softmax."""

from ..errors import Unsupported
from ..plan import guards
from ..plan.expr import require
from ..plan.tensor import Tensor
from ..plan.views import axis_of, reshape
from .movement import flatten
from .reduction import reduce_max, reduce_sum
from .registry import op


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """A vector of one value for each channel, ready to broadcast against `x`."""
    channels = x.shape[1:2] or (1,)
    require(
        guards.same_shape(parameter.shape, channels),
        f"{guards.show(parameter.shape)} is not one value for each channel of {guards.show(x.shape)}",
    )
    return reshape(parameter.cast(x.dtype), (*channels, *(1,) * (x.rank - 2)))


@op("BatchNormalization", since=7, widen=True)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Tensor:
    if training_mode or outputs > 1 or not spatial:
        raise Unsupported("training mode and spatial=0 are not supported")
    scale, bias, mean, variance = (per_channel(parameter, x) for parameter in (scale, bias, mean, variance))
    return (x - mean) * (scale / (variance + epsilon).apply("sqrt")) + bias


@op("Softmax", since=13, widen=True)
def softmax(x: Tensor, *, axis: int = -1) -> Tensor:
    axes = [axis_of(axis, x.rank)]
    powers = (x - reduce_max(x, axes, True)).apply("exp")
    return powers * (1 / reduce_sum(powers, axes, True))


@op("Softmax", widen=True)
def softmax_of_rows(x: Tensor, *, axis: int = 1) -> Tensor:
    return reshape(softmax(flatten(x, axis=axis)), x.shape)
