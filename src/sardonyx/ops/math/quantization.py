"""Conversion between real numbers and their quantised codes."""

from dataclasses import replace

import numpy as np

from ...errors import axis_of, require
from ...graph.tensors import dtype_of
from ...symbolic import guards
from ...symbolic.dtypes import F32, F64, I8, I32, SMALL_FLOATS, SMALL_INTEGERS, U8, integer_range, is_float, is_integer
from ...symbolic.expr import Expr, select
from ...symbolic.index import ceil_div, hint, round_up
from ...tensors.codes import BYTES, Coded, coded, in_blocks
from ...tensors.contraction import BlockCodes
from ...tensors.conversions import converted, widened
from ...tensors.reductions import reduce_axes
from ...tensors.tensor import Constant, Tensor, elementwise, tabulate
from ...tensors.views import replaced, reshape
from ..array.casts import convert
from ..operands import scalar
from ..registry import op

_FAR = 2**20  # This is beyond every code of 16 bits or fewer, and well within int32.
_NIBBLES = {np.dtype("int4"): I8, np.dtype("uint4"): U8}  # Each maps to the byte type that holds it.
_WORTH_KEEPING_SMALL = 1 << 16  # Weights with fewer elements stay in the cache even as floats.


def per_tensor(parameter: Tensor) -> Tensor:
    """Returns a scale or zero point that serves a whole tensor as a scalar."""
    return tabulate((), lambda: scalar(parameter, "this scale or zero point"))


def spread(parameter: Tensor, x: Tensor, axis: int, block_size: int = 0) -> Tensor:
    """Shape per-tensor, per-axis or per-block scales or zero points so that they broadcast against `x`."""
    require(block_size >= 0, f"block_size must not be negative, but is {block_size}")
    if guards.equal(parameter.size, 1):
        return per_tensor(parameter)
    axis = axis_of(axis, x.rank) if x.rank != 1 else 0
    wanted = replaced(x.shape, axis, ceil_div(x.shape[axis], block_size)) if block_size else (x.shape[axis],)
    require(
        guards.same_shape(parameter.shape, wanted),
        f"scales and zero points must have one element or the shape {guards.show(wanted)}, "
        f"not {guards.show(parameter.shape)}",
    )
    if block_size:
        return tabulate(x.shape, lambda *i: parameter[replaced(i, axis, i[axis] // block_size)])
    return reshape(parameter, wanted + (1,) * (x.rank - axis - 1))


def minus_zero_point(codes: Tensor, zero_point: Tensor | None) -> Tensor:
    """Subtract the zero point exactly: in int32, or in float32 if the codes are floats."""
    wide = F32 if codes.dtype in SMALL_FLOATS or is_float(codes.dtype) else I32
    return convert(codes, wide) if zero_point is None else convert(codes, wide) - convert(zero_point, wide)


def encoded(steps: Tensor, zero_point: Tensor, saturate: int = 1, near: bool = False) -> Tensor:
    """Round `steps`, add the zero point and saturate to its type. `near` promises that they fit well in int32."""
    dtype = zero_point.dtype
    require(
        dtype in SMALL_FLOATS or dtype in SMALL_INTEGERS or (is_integer(dtype) and dtype.itemsize <= 4),
        f"{dtype} is not a quantised type",
    )
    wide = F64 if steps.dtype == F64 or dtype.itemsize == 4 else F32

    def code(step: Expr, zero: Expr) -> Expr:
        step, zero = step.cast(wide), widened(zero).cast(wide)
        if dtype in SMALL_FLOATS:
            return converted(select(zero.equals(0), step, step + zero), dtype, bool(saturate))
        low, high = integer_range(dtype)
        if wide == F32:  # Clamping the integers takes the fewest instructions.
            bounded = step if near else select(step > -_FAR, step, -_FAR).min(_FAR)  # NaN becomes the lowest code
            return converted((bounded.apply("round").cast(I32) + zero.cast(I32)).max(low).min(high), dtype)
        level = step.apply("round") + zero
        return converted(select(level > low, level, low).min(high).cast(I32), dtype)

    return elementwise(code, steps, zero_point)


def requantized(sums: Tensor, scale: Tensor, y_scale: Tensor, y_zero: Tensor) -> Tensor:
    """Rescale sums to codes with one float32 multiplication, as ONNX Runtime does, so that ties round alike."""
    factor = scale / per_tensor(y_scale).cast(F32)
    near = factor.is_constant and bool((abs(factor.value()) <= 0.5).all())
    return encoded(sums.cast(F32) * factor, per_tensor(y_zero), near=near)


def keeps_order(x: Coded) -> bool:
    """Returns whether distinct codes stand for distinct numbers, in the same order."""
    return x.is_uniform_bytes and x.scale.is_constant and bool(1e-30 < x.scale.value() < 1e30)


def _round_trips(x: Coded, scale: Tensor, zero: Tensor) -> bool:
    """Returns whether quantising `x` with this scale and zero point gives its own codes back."""

    def same(own: Tensor | None, given: Tensor) -> bool:
        if own is None or not (own.is_constant and given.is_constant):
            return False
        return given.value().ravel().tolist() == [own.value()]

    return keeps_order(x) and x.codes.dtype == zero.dtype and same(x.scale, scale) and same(x.zero, zero)


@op("QuantizeLinear")
@op("QuantizeLinear", domain="com.microsoft")
def quantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else U8 if zero_point is None else zero_point.dtype
    zero_point = Constant(0, dtype) if zero_point is None else zero_point
    require(zero_point.dtype == dtype, f"output_dtype is {dtype}, but the zero point is {zero_point.dtype}")
    exact = F64 if is_integer(scale.dtype) else F32
    working = dtype_of(precision) if precision else scale.dtype if is_float(scale.dtype) else exact
    require(is_float(working), f"precision must be a float type, not {working}")
    known = coded(x) if working == scale.dtype == F32 and guards.equal(scale.size, 1) else None
    if known is not None and known.zero is None and is_integer(dtype) and guards.equal(zero_point.size, 1):
        return requantized(known.codes, known.scale, scale, zero_point)
    if known is not None and _round_trips(known, scale, zero_point):
        return known.codes
    steps = convert(x, working) / spread(convert(scale, working), x, axis, block_size)
    return encoded(steps, spread(zero_point, x, axis, block_size), saturate)


@op("DequantizeLinear")
@op("DequantizeLinear", domain="com.microsoft")
def dequantize(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Tensor:
    dtype = dtype_of(output_dtype) if output_dtype else scale.dtype
    require(is_float(dtype), f"its output must be of a float type, not {dtype}")
    scale, mixed = convert(scale, F32), zero_point is not None and zero_point.dtype != x.dtype
    if x.dtype not in (*BYTES, *_NIBBLES, I32) or dtype != F32 or mixed:
        zero = None if zero_point is None else spread(zero_point, x, axis, block_size)
        return (minus_zero_point(x, zero).cast(F32) * spread(scale, x, axis, block_size)).cast(dtype)
    bits, held = (4, _NIBBLES[x.dtype]) if x.dtype in _NIBBLES else (8, x.dtype)
    x, zero = convert(x, held), Constant(0, held) if zero_point is None else convert(zero_point, held)
    known = Coded(x, spread(scale, x, axis, block_size), spread(zero, x, axis, block_size))
    if x.rank == 2 and held in BYTES and all(part.is_constant for part in (x, scale, zero)):
        if block_size and axis in (0, -2):
            known = _as_weights(known, scale, zero, bits, block_size)
        elif not block_size and known.varies_only_along(-1):
            known = _as_weights(known, scale, zero, bits, hint(round_up(x.shape[0], 32)))
    return known.real()


def _as_weights(x: Coded, scale: Tensor, zero: Tensor, bits: int, block: int) -> Coded:
    """Let a float product read a large constant matrix as codes. `scale` and `zero` have a row for each block."""
    if not BlockCodes.suits(block) or hint(x.codes.size) < _WORTH_KEEPING_SMALL:
        return x
    return replace(x, blocks=lambda: in_blocks(x.codes.value(), scale.value(), zero.value(), bits, block))


@op("DynamicQuantizeLinear")
def dynamic_quantize(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low = reduce_axes(x, "min", range(x.rank), keep=False).min(0)
    high = reduce_axes(x, "max", range(x.rank), keep=False).max(0)
    scale = elementwise(lambda span: select(span.equals(0), 1, span / 255), high - low)
    zero_point = encoded(-low / scale, Constant(0, U8))
    return quantize(x, scale, zero_point), scale, zero_point
