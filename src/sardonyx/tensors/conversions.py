"""Conversions between any two numeric types, rounded once. Those to and from the small types work on their bits."""

import functools

import ml_dtypes
import numpy as np

from ..symbolic.dtypes import (
    BF16,
    E5M2,
    E8M0,
    F16,
    F32,
    F64,
    FLOAT8,
    I8,
    I32,
    SMALL_FLOATS,
    SMALL_INTEGERS,
    U8,
    bit_width,
    integer_range,
    is_float,
    is_integer,
)
from ..symbolic.expr import Expr, as_index, select
from .tensor import Constant

ROUND_MODES = {"up": (1 << 23) - 1, "nearest": 1 << 22, "down": 0}  # Each adds this to a float32's mantissa.


def converted(x: Expr, dtype: np.dtype, saturate: bool = True, round_mode: str = "up") -> Expr:
    """Cast `x` to any numeric type. `saturate` applies to the 8-bit floats, and `round_mode` to E8M0 alone."""
    if x.dtype == dtype:
        return x
    x = widened(x)
    if dtype in SMALL_INTEGERS:
        if is_float(x.dtype):  # A value out of range is undefined, but the standard's tests expect zero.
            low, high = integer_range(dtype)
            x = select((x > low - 1) & (x < high + 1), x, 0)
        return from_bits(x.cast(U8) & ((1 << bit_width(dtype)) - 1), dtype)
    if dtype == E8M0:
        return from_bits(_exponent_code(_rounded_to_odd(x), saturate, round_mode), dtype)
    if dtype in SMALL_FLOATS:
        return from_bits(_float_code(_rounded_to_odd(x), dtype, saturate), dtype)
    rounds_twice = dtype == BF16 or (x.dtype, dtype) == (F64, F16)
    return (_rounded_to_odd(x) if rounds_twice else x).cast(dtype)


def widened(x: Expr) -> Expr:
    """Returns the same value in a type that has arithmetic."""
    if x.dtype in SMALL_FLOATS:
        return _values(x.dtype)[as_index(x.bitcast(U8), 256)]
    if x.dtype in SMALL_INTEGERS:
        spare = 8 - bit_width(x.dtype)
        return (x.bitcast(I8 if integer_range(x.dtype)[0] else U8) << spare) >> spare
    return x


def from_bits(bits: Expr, dtype: np.dtype) -> Expr:
    """Returns the element of a one-byte type that has the given bits."""
    return bits.cast(U8).bitcast(dtype)


def _values(dtype: np.dtype) -> Constant:
    codes = np.arange(256, dtype=U8) & ((1 << bit_width(dtype)) - 1)
    with np.errstate(invalid="ignore"):
        return Constant(codes.view(dtype).astype(F32))


def _rounded_to_odd(x: Expr) -> Expr:
    """Truncate to float32 and set the last bit if any was lost, so that a second rounding is still correct."""
    if x.dtype.itemsize < 4 or x.dtype == F32:
        return x.cast(F32)
    if is_integer(x.dtype) and x.dtype.itemsize == 8:
        x = select(abs(x.cast(F64)) < 2.0**53, x, ((x >> 11) | (x & 0x7FF).min(1)) << 11)
    exact = x.cast(F64)
    nearest = exact.cast(F32)
    back = nearest.cast(F64)
    cut = nearest.bitcast(I32) - (abs(back) > abs(exact)).cast(I32)
    return (cut | (~back.equals(exact)).cast(I32)).bitcast(F32)


@functools.cache
def _code(value: float, dtype: np.dtype) -> int:
    with np.errstate(invalid="ignore"):
        return int(np.float32(value).astype(dtype).view(U8))


def _float_code(x: Expr, dtype: np.dtype, saturate: bool) -> Expr:
    info = ml_dtypes.finfo(dtype)
    dropped, largest = 23 - info.nmant, _code(float(info.max), dtype)
    size = abs(x)
    rebiased = size.bitcast(I32) - ((126 + info.minexp) << 23)
    normal = (rebiased + ((1 << (dropped - 1)) - 1) + ((rebiased >> dropped) & 1)) >> dropped
    subnormal = (size.min(1) * (1 / float(info.smallest_subnormal))).apply("round").cast(I32)
    code = select(size < float(info.smallest_normal), subnormal, normal)
    # The code after the largest is infinity in E5M2, and NaN in the other 8-bit floats.
    code = code.min(largest + (dtype in FLOAT8 and not saturate))
    sign = (x.bitcast(I32) >> 31) & (1 << (info.bits - 1))
    if dtype not in FLOAT8:
        return select(x.is_nan(), _code(np.nan, dtype), code | sign)
    if not _code(-0.0, dtype):  # This type's NaN takes the place of negative zero.
        return select(x.is_nan(), 0x80, select(code.equals(0), code, code | sign))
    return select(x.is_nan(), 0x7E if dtype == E5M2 else 0x7F, code) | sign


def _exponent_code(x: Expr, saturate: bool, round_mode: str) -> Expr:
    """Code `n` stands for 2**(n - 127), and 255 for NaN."""
    least, greatest = 1 << 22, 254 << 23  # These are the bits of 2**-127, which is subnormal, and of 2**127.
    bits = abs(x).bitcast(I32)
    inside = bits.max(least).min(greatest)
    spread = select(inside < 2 * least, (inside - least) * 2, inside)
    code = (spread + ROUND_MODES[round_mode]) >> 23
    return select(x.is_nan() if saturate else ~inside.equals(bits), 255, code)
