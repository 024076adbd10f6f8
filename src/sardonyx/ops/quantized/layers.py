"""The com.microsoft operators that dequantise, apply a float operator and quantise again."""

from collections.abc import Callable
from typing import Any

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import F32
from ...symbolic.expr import from_index
from ...symbolic.index import product
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Tensor, tabulate
from ...tensors.views import concat, move_axis
from ..math.activations import leaky_relu, sigmoid
from ..math.quantization import dequantize, encoded, minus_zero_point, per_tensor, quantize
from ..nn.normalization import softmax, softmax_of_rows
from ..nn.pooling import average_pool
from ..registry import forwards, op

DOMAIN = "com.microsoft"


def _real(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    return dequantize(codes, per_tensor(scale), None if zero is None else per_tensor(zero))


def _codes(y: Tensor, scale: Tensor, zero: Tensor | None, like: Tensor) -> Tensor:
    return quantize(y, per_tensor(scale), Constant(0, like.dtype) if zero is None else per_tensor(zero))


def _binary(name: str, function: Callable[[Tensor, Tensor], Tensor]) -> None:
    @op(name, domain=DOMAIN)
    def definition(
        a: Tensor,
        a_scale: Tensor,
        a_zero: Tensor | None,
        b: Tensor,
        b_scale: Tensor,
        b_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
    ) -> Tensor:
        return _codes(function(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero)), y_scale, y_zero, a)


_binary("QLinearAdd", Tensor.__add__)
_binary("QLinearMul", Tensor.__mul__)


def _unary(name: str, function: Callable[..., Tensor]) -> None:
    @op(name, domain=DOMAIN)
    @forwards(function)
    def definition(
        x: Tensor,
        x_scale: Tensor,
        x_zero: Tensor | None,
        y_scale: Tensor,
        y_zero: Tensor | None = None,
        **attributes: Any,
    ) -> Tensor:
        return _codes(function(_real(x, x_scale, x_zero), **attributes), y_scale, y_zero, x)


def _softmax_at_opset(x: Tensor, *, opset: int, axis: int | None = None) -> Tensor:
    function = softmax if opset >= 13 else softmax_of_rows
    return function(x) if axis is None else function(x, axis=axis)


_unary("QLinearSigmoid", sigmoid)
_unary("QLinearLeakyRelu", leaky_relu)
_unary("QLinearSoftmax", _softmax_at_opset)


@op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    require(
        len(parts) > 0 and len(parts) % 3 == 0 and all(part is not None for part in parts),
        "each tensor must come with a scale and a zero point",
    )
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return concat([_codes(_real(*triple), y_scale, y_zero, y_zero) for triple in triples], axis)


@op("QLinearAveragePool", domain=DOMAIN)
@forwards(average_pool)
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = average_pool(move_axis(_real(x, x_scale, x_zero), channels, 1), **attributes)
    return move_axis(_codes(y, y_scale, y_zero, x), 1, channels)


@op("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    require(x.rank >= 3, f"its input needs a batch, channels and space, not the shape {guards.show(x.shape)}")
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    count = tabulate((), lambda: from_index(product(x.shape[axis] for axis in space), F32))
    sums = reduce_axes(minus_zero_point(x, per_tensor(x_zero)), "add", space)
    return encoded(sums.cast(F32) * (per_tensor(x_scale) / (per_tensor(y_scale) * count)), per_tensor(y_zero))
