"""The elementwise functions that expressions are made of, each defined by its NumPy meaning."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .dtypes import F64, is_integer


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Integers round towards zero, and the minimum over -1 wraps."""
    return (a - np.fmod(a, b)) // b if is_integer(a.dtype) else a / b


def _erf(x: np.ndarray) -> np.ndarray:
    """NumPy lacks erf, so this sums a series of positive terms. It converges wherever erf has not yet rounded to 1."""
    z = np.clip(x.astype(F64), -6, 6)
    total = np.ones_like(z)
    for n in range(110, 0, -1):
        total = 1 + total * (2 * z * z / (2 * n + 1))
    return np.clip(2 / math.sqrt(math.pi) * z * np.exp(-z * z) * total, -1, 1).astype(x.dtype)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    """In the lower tail, where 1 + erf cancels, Laplace's continued fraction takes over."""
    z = x.astype(F64)
    a = np.clip(-z, 2, 40)
    fraction = a
    for n in range(100, 0, -1):
        fraction = a + n / fraction
    tail = np.exp(-a * a / 2) / (math.sqrt(2 * math.pi) * fraction)
    return np.where(z < -2, tail, (1 + _erf(z / math.sqrt(2))) / 2).astype(x.dtype)


COMPARISONS: dict[str, Callable[..., Any]] = {"less": np.less, "less_equal": np.less_equal, "equal": np.equal}

FLOAT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
    "pow": np.power,
    "exp": np.exp,
    "decay": np.exp,  # Its operand is never positive, so it takes fewer instructions than exp.
    "log": np.log,
    "log1p": np.log1p,
    "expm1": np.expm1,
    "softplus": lambda x: np.logaddexp(x, np.zeros_like(x)),
    "erf": _erf,
    "normal_cdf": _normal_cdf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
}

BIT_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,
    "min": np.minimum,
    "max": np.maximum,
    "neg": np.negative,
    "abs": np.abs,
    **COMPARISONS,
    **FLOAT_FUNCTIONS,
    **BIT_FUNCTIONS,
}


def convert(x: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast an array. A float reaches a narrow integer through int64, so that it wraps as in generated code."""
    if is_integer(dtype) and dtype.itemsize < 8 and not is_integer(x.dtype):
        x = x.astype(np.int64)
    return x.astype(dtype)
