"""The com.microsoft operators that dequantise, apply a float operator and quantise again."""

from collections.abc import Callable, Sequence

from ...symbolic import guards
from ...symbolic.dtypes import F32
from ...symbolic.expr import from_index, require
from ...symbolic.index import product
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Tensor, tabulate
from ...tensors.views import concat, move_axis
from ..math.activations import leaky_relu, sigmoid
from ..math.quantization import centred, dequantize, encoded, per_tensor, quantize
from ..nn.normalization import softmax, softmax_of_rows
from ..nn.pooling import average_pool
from ..registry import op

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


@op("QLinearSigmoid", domain=DOMAIN)
def qlinear_sigmoid(
    x: Tensor, x_scale: Tensor, x_zero: Tensor | None, y_scale: Tensor, y_zero: Tensor | None = None
) -> Tensor:
    return _codes(sigmoid(_real(x, x_scale, x_zero)), y_scale, y_zero, x)


@op("QLinearLeakyRelu", domain=DOMAIN)
def qlinear_leaky_relu(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 0.01,
) -> Tensor:
    return _codes(leaky_relu(_real(x, x_scale, x_zero), alpha=alpha), y_scale, y_zero, x)


@op("QLinearSoftmax", domain=DOMAIN)
def qlinear_softmax(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor,
    *,
    opset: int,
    axis: int | None = None,
) -> Tensor:
    function, usual_axis = (softmax, -1) if opset >= 13 else (softmax_of_rows, 1)
    return _codes(function(_real(x, x_scale, x_zero), axis=usual_axis if axis is None else axis), y_scale, y_zero, x)


@op("QLinearConcat", domain=DOMAIN)
def qlinear_concat(y_scale: Tensor, y_zero: Tensor, *parts: Tensor, axis: int) -> Tensor:
    require(
        len(parts) > 0 and len(parts) % 3 == 0 and all(part is not None for part in parts),
        "each tensor must come with a scale and a zero point",
    )
    triples = zip(parts[::3], parts[1::3], parts[2::3], strict=True)
    return concat([_codes(_real(*triple), y_scale, y_zero, y_zero) for triple in triples], axis)


@op("QLinearAveragePool", domain=DOMAIN)
def qlinear_average_pool(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor | None,
    y_scale: Tensor,
    y_zero: Tensor | None = None,
    *,
    kernel_shape: Sequence[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    channels_last: int = 0,
    count_include_pad: int = 0,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Tensor:
    channels = -1 if channels_last else 1
    y = average_pool(
        move_axis(_real(x, x_scale, x_zero), channels, 1),
        kernel_shape=kernel_shape,
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        count_include_pad=count_include_pad,
        pads=pads,
        strides=strides,
    )
    return move_axis(_codes(y, y_scale, y_zero, x), 1, channels)


@op("QLinearGlobalAveragePool", domain=DOMAIN)
def qlinear_global_average_pool(
    x: Tensor, x_scale: Tensor, x_zero: Tensor, y_scale: Tensor, y_zero: Tensor, *, channels_last: int = 0
) -> Tensor:
    require(x.rank >= 3, f"its input needs a batch, channels and space, not the shape {guards.show(x.shape)}")
    space = range(1, x.rank - 1) if channels_last else range(2, x.rank)
    count = tabulate((), lambda: from_index(product(x.shape[axis] for axis in space), F32))
    sums = reduce_axes(centred(x, per_tensor(x_zero)), "add", space)
    return encoded(sums.cast(F32) * (per_tensor(x_scale) / (per_tensor(y_scale) * count)), per_tensor(y_zero))
