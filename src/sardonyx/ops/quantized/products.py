"""Matrix products and convolutions of quantised tensors. Integer sums are exact in int32."""

from typing import Any

from ...errors import require
from ...symbolic import guards
from ...symbolic.dtypes import F32, I32
from ...tensors.codes import BYTES, centred_weights, convolve_codes, matmul_codes
from ...tensors.contraction import matmul
from ...tensors.tensor import Constant, Tensor, broadcastable
from ...tensors.views import reshape
from ..math.linear import transposed
from ..math.quantization import dynamic_quantize, minus_zero_point, per_tensor, requantized, spread
from ..nn.convolution import conv, window_of
from ..operands import plus
from ..registry import forwards, op


def _by_row(parameter: Tensor, a: Tensor) -> Tensor:
    """Shape a scale or zero point of the left operand so that it broadcasts against that and against the product."""
    if guards.equal(parameter.size, 1):
        return per_tensor(parameter)
    return broadcastable(
        reshape(parameter, (*parameter.shape, 1)) if parameter.rank == 1 else parameter, (*a.shape[:-1], 1)
    )


def _by_column(parameter: Tensor, b: Tensor) -> Tensor:
    if guards.equal(parameter.size, 1):
        return per_tensor(parameter)
    require(b.rank > 1, "a vector takes one scale and one zero point")
    if parameter.rank == 2 and guards.equal(parameter.shape[0], 1):
        parameter = reshape(parameter, parameter.shape[1:])
    return broadcastable(parameter, (*b.shape[:-2], 1, b.shape[-1]))


def _are_bytes(codes: Tensor, zero: Tensor | None) -> bool:
    return codes.dtype in BYTES and (zero is None or zero.dtype == codes.dtype)


@op("MatMulInteger")
def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a_zero, b_zero = None if a_zero is None else _by_row(a_zero, a), None if b_zero is None else _by_column(b_zero, b)
    if _are_bytes(a, a_zero) and _are_bytes(b, b_zero):
        return matmul_codes(a, a_zero, centred_weights(b, b_zero))
    a, b = minus_zero_point(a, a_zero), minus_zero_point(b, b_zero)
    return matmul(a, b) if a.dtype == b.dtype else matmul(a.cast(F32), b.cast(F32))  # one may hold 8-bit floats


def _product_scale(a: Tensor, a_scale: Tensor, b: Tensor, b_scale: Tensor) -> Tensor:
    """Returns the scale that turns the integer sums into real numbers."""
    scale = _by_row(a_scale, a).cast(F32) * _by_column(b_scale, b).cast(F32)
    if b.rank == 1 and scale.rank:  # the product has no axis of columns
        return reshape(scale, scale.shape[:-1])
    return reshape(scale, (*scale.shape[:-2], scale.shape[-1])) if a.rank == 1 and scale.rank > 1 else scale


@op("QLinearMatMul")
def qlinear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
) -> Tensor:
    return requantized(matmul_integer(a, b, a_zero, b_zero), _product_scale(a, a_scale, b, b_scale), y_scale, y_zero)


def _convolved(
    x: Tensor, weights: Tensor, x_zero: Tensor | None, w_zero: Tensor | None, bias: Tensor | None, **attributes: Any
) -> Tensor:
    """Returns the integer sums, as int32 or float32."""
    x_zero = None if x_zero is None else per_tensor(x_zero)
    w_zero = None if w_zero is None else spread(w_zero, weights, 0)
    require(bias is None or bias.dtype == I32, "its bias must be int32")
    if not (_are_bytes(x, x_zero) and _are_bytes(weights, w_zero)):
        return conv(minus_zero_point(x, x_zero), minus_zero_point(weights, w_zero), bias, **attributes)
    groups = attributes.pop("group", 1)
    return convolve_codes(
        x, x_zero, centred_weights(weights, w_zero), bias, window_of(x, weights, **attributes), groups
    )


@op("ConvInteger")
@forwards(conv)
def conv_integer(
    x: Tensor, weights: Tensor, x_zero: Tensor | None = None, w_zero: Tensor | None = None, **attributes: Any
) -> Tensor:
    return _convolved(x, weights, x_zero, w_zero, None, **attributes).cast(I32)


@op("QLinearConv")
@forwards(conv)
def qlinear_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weights: Tensor,
    w_scale: Tensor,
    w_zero: Tensor,
    y_scale: Tensor,
    y_zero: Tensor,
    bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    sums = _convolved(x, weights, x_zero, w_zero, bias, **attributes)
    return requantized(sums, per_tensor(x_scale) * spread(w_scale, sums, 1), y_scale, y_zero)


@op("MatMulIntegerToFloat", domain="com.microsoft", widen=True)
def matmul_integer_to_float(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor,
    b_scale: Tensor,
    a_zero: Tensor | None = None,
    b_zero: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    sums = matmul_integer(a, b, a_zero, b_zero).cast(F32)
    # The fusion that makes this node may take any factor of the product for a's scale, which then broadcasts as in Mul.
    return plus(sums * (a_scale * _product_scale(a, Constant(1, F32), b, b_scale)), bias)


@op("DynamicQuantizeMatMul", domain="com.microsoft")
def dynamic_quantize_matmul(
    a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Tensor | None = None, bias: Tensor | None = None
) -> Tensor:
    codes, a_scale, a_zero = dynamic_quantize(a)
    return matmul_integer_to_float(codes, b, a_scale, b_scale, a_zero, b_zero, bias)


@op("QGemm", domain="com.microsoft")
def qgemm(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    c: Tensor | None = None,
    y_scale: Tensor | None = None,
    y_zero: Tensor | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    require(a.rank == b.rank == 2, f"its operands must be matrices, not of ranks {a.rank} and {b.rank}")
    a, b = transposed(a, transA), transposed(b, transB)
    sums = plus(matmul_integer(a, b, a_zero, b_zero), c)
    scale = _product_scale(a, a_scale * alpha, b, b_scale)
    if y_scale is None:
        return sums.cast(F32) * scale
    return requantized(sums, scale, y_scale, Constant(0, a.dtype) if y_zero is None else y_zero)
