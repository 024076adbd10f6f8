"""Element types, which are NumPy dtypes throughout."""

import ml_dtypes
import numpy as np

from ..runtime.abi import HOST_KINDS

BOOL, STRING = np.dtype(np.bool_), np.dtype(object)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16 = np.dtype(ml_dtypes.bfloat16)

HALVES = (F16, BF16)  # These are stored in 16 bits and computed in 32.

# These take a byte for each element and have no arithmetic: `conversions` turns them into types that do.
E5M2, E8M0 = np.dtype(ml_dtypes.float8_e5m2), np.dtype(ml_dtypes.float8_e8m0fnu)
FLOAT8 = (E5M2, *(np.dtype(f"float8_{kind}") for kind in ("e4m3fn", "e4m3fnuz", "e5m2fnuz")))
SMALL_FLOATS = (*FLOAT8, E8M0, *map(np.dtype, ("float6_e2m3fn", "float6_e3m2fn", "float4_e2m1fn")))
SMALL_INTEGERS = tuple(map(np.dtype, ("int4", "uint4", "int2", "uint2")))


def is_float(dtype: np.dtype) -> bool:
    return dtype in (F32, F64, F16, BF16)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def computed_as(dtype: np.dtype) -> np.dtype:
    return F32 if dtype in HALVES else dtype


def is_native(dtype: np.dtype) -> bool:
    """Returns whether generated code can hold the type. Strings and complex numbers stay in NumPy."""
    return dtype.kind not in HOST_KINDS


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """Returns the least and the greatest value of a type that has arithmetic."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)


def integer_range(dtype: np.dtype) -> tuple[int, int]:
    """Returns the least and the greatest value of any integer type, the small ones included."""
    info = ml_dtypes.iinfo(dtype)
    return int(info.min), int(info.max)


def bit_width(dtype: np.dtype) -> int:
    """Returns how many bits carry a value. Small types keep theirs at the low end of a byte."""
    if dtype in SMALL_FLOATS:
        return int(ml_dtypes.finfo(dtype).bits)
    return int(ml_dtypes.iinfo(dtype).bits) if dtype in SMALL_INTEGERS else 8 * dtype.itemsize
