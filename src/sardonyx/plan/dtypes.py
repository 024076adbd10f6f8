"""Element types, which are NumPy dtypes throughout."""

import ml_dtypes
import numpy as np

BOOL, STRING = np.dtype(np.bool_), np.dtype(object)
I8, I16, I32, I64 = (np.dtype(f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (np.dtype(f"float{bits}") for bits in (16, 32, 64))
BF16 = np.dtype(ml_dtypes.bfloat16)

HALVES = (F16, BF16)  # stored in 16 bits, computed in 32


def is_float(dtype: np.dtype) -> bool:
    return dtype in (F32, F64, F16, BF16)


def is_integer(dtype: np.dtype) -> bool:
    return dtype.kind in "iu"


def is_native(dtype: np.dtype) -> bool:
    """Whether generated code can hold it. Strings and complex numbers stay in NumPy."""
    return dtype.kind not in "OUSc"


def extremes(dtype: np.dtype) -> tuple[float, float]:
    """The least and the greatest value."""
    if is_integer(dtype):
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype == BOOL else (-np.inf, np.inf)
