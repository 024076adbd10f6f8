"""Normalisations and Softmax. A variance takes a second pass over the data, so that a large mean costs no accuracy."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ...errors import InvalidGraph, axis_of, require
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, is_float
from ...symbolic.expr import Expr, select
from ...symbolic.index import Index
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Tensor, broadcastable, elementwise, reduce, tabulate
from ...tensors.views import axes_of, padded_at, replaced, reshape
from ..operands import require_shape
from ..registry import forwards, op
from .centring import Centre, centre_of, mean_of, pivot_of


def _widened(x: Tensor, stash: np.dtype = F32) -> Tensor:
    """Statistics are never computed in less than float32, or than the input has."""
    if not is_float(x.dtype):
        raise InvalidGraph(f"its input must be floating point, not {x.dtype}")
    return x.cast(F64 if F64 in (x.dtype, stash) else F32)


def _stash(stash_type: int) -> np.dtype:
    for choice in ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16:
        if choice == stash_type:
            return choice.numpy()
    raise InvalidGraph(f"stash_type {stash_type} is not a floating-point type")


def _moments(x: Tensor, axes: Sequence[int]) -> tuple[Centre, Tensor]:
    """Returns the mean and the variance."""
    centre = centre_of(x, axes)
    return centre, centre.variance(x, lambda squares: mean_of(squares, axes))


def _fitted(parameter: Tensor, x: Tensor) -> Tensor:
    return broadcastable(parameter, x.shape).cast(x.dtype)


@op("LayerNormalization", since=17)
def layer_normalization(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, the mean and the inverse standard deviation."""
    stash, axes = _stash(stash_type), range(axis_of(axis, x.rank), x.rank)
    wide = _widened(x, stash)
    centre, variance = _moments(wide, axes)
    inverse = 1 / (variance + epsilon).apply("sqrt")
    y = centre.distances(wide) * inverse * _fitted(scale, wide)
    y = y if bias is None else y + _fitted(bias, wide)
    return y.cast(x.dtype), centre.mean().cast(stash), inverse.cast(stash)


@op("LayerNormalization")
def layer_normalization_1(
    x: Tensor, scale: Tensor, bias: Tensor | None = None, **attributes: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """This is ONNX Runtime's own, older operator. Its result has `scale`'s type, and it ignores unknown attributes."""
    wide = x.cast(scale.dtype) if scale.dtype.itemsize > x.dtype.itemsize else x
    known = {name: attributes[name] for name in attributes.keys() & {"axis", "epsilon", "stash_type"}}
    y, mean, inverse = layer_normalization(wide, scale, bias, **known)
    return y.cast(scale.dtype), mean, inverse


@op("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1, **_: object
) -> tuple[Tensor, Tensor]:
    """Returns the result, in the type of `scale`, and the inverse of the root mean square."""
    stash = _stash(stash_type)
    wide = _widened(x, stash)
    inverse = 1 / (mean_of(wide * wide, range(axis_of(axis, x.rank), x.rank)) + epsilon).apply("sqrt")
    return (wide * inverse * _fitted(scale, wide)).cast(scale.dtype), inverse.cast(stash)


@op("RMSNormalization", since=23)
@forwards(simplified_layer_normalization)
def rms_normalization(x: Tensor, scale: Tensor, **attributes: Any) -> Tensor:
    return simplified_layer_normalization(x, scale, **attributes)[0]


def per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    """Shape a vector with one value for each channel so that it broadcasts against `x`."""
    channels = x.shape[1:2] or (1,)
    require(
        guards.same_shape(parameter.shape, channels),
        f"{guards.show(parameter.shape)} is not one value for each channel of {guards.show(x.shape)}",
    )
    return reshape(parameter.cast(x.dtype), (*channels, *(1,) * (x.rank - 2)))


def _standardized(distances: Tensor, variance: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    gain = per_channel(scale, distances) / (variance + epsilon).apply("sqrt")
    return distances * gain + per_channel(bias, distances)


@op("InstanceNormalization", widen=True)
def instance_normalization(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    require(x.rank >= 3, f"its input must have a batch, channels and space, not shape {guards.show(x.shape)}")
    if (image := _grouped_from(x)) is not None:
        groups = guards.fixed(x.shape[1])
        scale, bias = (reshape(per_channel(parameter, x), [groups]) for parameter in (scale, bias))
        return reshape(group_normalization_18(image, scale, bias, num_groups=groups, epsilon=epsilon), x.shape)
    centre, variance = _moments(x, range(2, x.rank))
    return _standardized(centre.distances(x), variance, scale, bias, epsilon)


def _grouped_from(x: Tensor) -> Tensor | None:
    """Returns the image that was reshaped into `x` to group its channels, as exporters spell GroupNormalization."""
    image = x.unreshaped
    if image is None or x.slot is not None or x.dtype != F32 or image.rank < 3 or image.shape[0] != x.shape[0]:
        return None
    channels, groups = image.shape[1], x.shape[1]
    fits = isinstance(channels, int) and isinstance(groups, int) and 0 < groups <= channels and channels % groups == 0
    return image if fits else None


def _group_size(x: Tensor, groups: int) -> int:
    require(
        x.rank >= 2 and groups > 0 and guards.fixed(x.shape[1]) % groups == 0,
        f"the channels of {guards.show(x.shape)} do not divide into {groups} groups",
    )
    return guards.fixed(x.shape[1]) // groups


@op("GroupNormalization", since=21)
def group_normalization(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Tensor:
    size, space = _group_size(x, num_groups), range(2, x.rank)

    def over_group(parts: Tensor, combine: str) -> Tensor:
        """Combine over each group, but store the result for each channel, so that the image's loop has no groups."""
        return reduce(parts.shape, [size], combine, lambda i, j: parts[i[0], i[1] // size * size + j[0], *i[2:]])

    def average(terms: Tensor) -> Tensor:
        """Each channel is summed first, which suits either layout."""
        return over_group(mean_of(terms, space), "add") / size

    wide = _widened(x, _stash(stash_type))
    pivots = pivot_of(wide, space)
    pivot = over_group(pivots, "min").max(over_group(pivots, "max").min(0))
    centre = Centre(pivot, average(wide - pivot))
    return _standardized(centre.distances(wide), centre.variance(wide, average), scale, bias, epsilon).cast(x.dtype)


@op("GroupNormalization", since=18)
def group_normalization_18(x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5) -> Tensor:
    size = _group_size(x, num_groups)

    def repeated(parameter: Tensor) -> Tensor:
        require(guards.same_shape(parameter.shape, [num_groups]), "scale and bias must have one value for each group")
        return tabulate([num_groups * size], lambda c: parameter[c // size])

    return group_normalization(x, repeated(scale), repeated(bias), num_groups=num_groups, epsilon=epsilon)


@op("BatchNormalization", since=14)
def batch_normalization(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """In training, the result is followed by the running mean and variance, then those of this batch."""
    require(x.rank > 0, "its input cannot be a scalar")
    wide = _widened(x)
    running = per_channel(mean, wide), per_channel(variance, wide)
    if not training_mode:
        return (_standardized(wide - running[0], running[1], scale, bias, epsilon).cast(x.dtype),)
    centre, spread = _moments(wide, [0, *range(2, x.rank)])
    current = centre.mean(), spread
    updated = [old * momentum + new * (1 - momentum) for old, new in zip(running, current, strict=True)]
    statistics = (reshape(statistic, mean.shape).cast(mean.dtype) for statistic in (*updated, *current))
    return _standardized(centre.distances(wide), spread, scale, bias, epsilon).cast(x.dtype), *statistics


@op("BatchNormalization")
def batch_normalization_1(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    is_test: int = 0,
    momentum: float = 0.9,
    spatial: int = 1,
) -> tuple[Tensor, ...]:
    given, parameters = x, [scale, bias, mean, variance]
    if not spatial and scale.rank > 1:  # each position is a channel of its own
        for parameter in parameters:
            require_shape(parameter, x.shape[1:], "with spatial=0 its parameters")
        x = reshape(x, (x.shape[0], scale.size))
        parameters = [reshape(parameter, [scale.size]) for parameter in parameters]
    y, *statistics = batch_normalization(
        x, *parameters, epsilon=epsilon, momentum=momentum, training_mode=outputs > 1 and not is_test
    )
    return reshape(y, given.shape), *(reshape(statistic, mean.shape) for statistic in statistics)


@op("MeanVarianceNormalization", since=9, widen=True)
def mean_variance_normalization(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    centre, variance = _moments(x, axes_of(axes or range(x.rank), x.rank))
    return centre.distances(x) * (1 / (variance.apply("sqrt") + epsilon))


@op("MeanVarianceNormalization", widen=True)
def mean_variance_normalization_1(x: Tensor, *, across_channels: int = 0, normalize_variance: int = 1) -> Tensor:
    axes = [axis for axis in range(x.rank) if across_channels or axis != 1]
    return mean_variance_normalization(x, axes=axes) if normalize_variance else centre_of(x, axes).distances(x)


@op("LpNormalization", widen=True)
def lp_normalization(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    require(p in (1, 2), f"p must be 1 or 2, not {p}")
    total = reduce_axes(abs(x) if p == 1 else x * x, "add", [axis_of(axis, x.rank)])
    return elementwise(lambda v, norm: select(norm.equals(0), 0, v / norm), x, total if p == 1 else total.apply("sqrt"))


@op("LRN", widen=True)
def local_response_normalization(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    require(x.rank >= 2 and size > 0, "it needs an input with channels, and a positive size")
    require(size <= 1 << 16, f"a size of {size} is past the limit of {1 << 16}")

    def square(i: list[Index], tap: list[Index]) -> Expr:
        neighbour = padded_at(x, replaced(i, 1, i[1] + tap[0] - (size - 1) // 2), 0)
        return neighbour * neighbour

    def damped(value: Expr, squares: Expr) -> Expr:
        base = squares * (alpha / size) + bias
        if beta == 0.75:  # Nearly every model uses this value, and two roots cost far less than a power.
            root = base.apply("sqrt")
            return value / (root * root.apply("sqrt"))
        return value / base.apply("pow", beta)

    return elementwise(damped, x, reduce(x.shape, [size], "add", square))


def _softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    powers = (x - reduce_axes(x, "max", axes)).apply("decay")
    return powers * (1 / reduce_axes(powers, "add", axes))


def _log_softmax(x: Tensor, axes: Sequence[int]) -> Tensor:
    largest = reduce_axes(x, "max", axes)
    # The largest element's power is 1. Left in the sum, it would round away the logarithm of a near certainty.
    smaller = elementwise(lambda v, top: select((v - top).equals(0), 0, (v - top).apply("decay")), x, largest)
    ties = reduce_axes(x.equals(largest).cast(x.dtype), "add", axes)
    return x - largest - (reduce_axes(smaller, "add", axes) + (ties - 1)).apply("log1p")


def _in_both_forms(name: str, function: Callable[[Tensor, Sequence[int]], Tensor]) -> list[Callable[..., Tensor]]:
    @op(name, since=13, widen=True)
    def along_axis(x: Tensor, *, axis: int = -1) -> Tensor:
        return function(x, [axis_of(axis, x.rank)])

    @op(name, widen=True)
    def of_rows(x: Tensor, *, axis: int = 1) -> Tensor:
        """Before opset 13, all axes from `axis` on form one row."""
        require(-x.rank <= axis <= x.rank, f"axis {axis} is out of range for rank {x.rank}")
        return function(x, range(x.rank)[axis:])

    return [along_axis, of_rows]


softmax, softmax_of_rows = _in_both_forms("Softmax", _softmax)
_in_both_forms("LogSoftmax", _log_softmax)
