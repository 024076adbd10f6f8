"""The functions of `plan.functions` and the casts, spelled in Triton. Operands are names of variables."""

from typing import Any

import numpy as np

from ...errors import Unsupported
from ...symbolic.dtypes import BF16, BOOL, F32, F64, I64, U8, is_float, is_integer
from ...symbolic.functions import FLOAT_FUNCTIONS

_PROPAGATING = "propagate_nan=tl.PropagateNan.ALL"

# `tl.max` would drop a NaN, and `tl.sum` would widen integers.
PRELUDE = f"""\
import triton
import triton.language as tl
from triton.language.extra import libdevice

@triton.jit
def fold_add(a, b):
    return a + b

@triton.jit
def fold_mul(a, b):
    return a * b

@triton.jit
def fold_min(a, b):
    return tl.minimum(a, b, {_PROPAGATING})

@triton.jit
def fold_max(a, b):
    return tl.maximum(a, b, {_PROPAGATING})
"""

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "and": "&",
    "or": "|",
    "xor": "^",
}
_LIBDEVICE = {name: name for name in FLOAT_FUNCTIONS} | {
    "round": "rint",
    "normal_cdf": "normcdf",
    "rem": "fmod",
    "decay": "exp",
}
# Triton's own division and square root of float32 are approximate.
_FOR_FLOAT32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "decay": "tl.exp"}


def _has_arithmetic(dtype: np.dtype) -> bool:
    return is_float(dtype) or is_integer(dtype) or dtype == BOOL


def type_name(dtype: np.dtype) -> str:
    """Types with no arithmetic of their own are carried as bytes."""
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}" if _has_arithmetic(dtype) else "tl.uint8"


def stored_type(dtype: np.dtype) -> str:
    """What memory holds, as signatures spell it."""
    if not (is_float(dtype) or is_integer(dtype)):
        return "u8"
    return f"{'bf' if dtype == BF16 else 'fp' if is_float(dtype) else dtype.kind}{8 * dtype.itemsize}"


def literal(value: Any, dtype: np.dtype) -> str:
    array = np.asarray(value, dtype)
    if is_integer(dtype) or dtype == BOOL or (dtype in (F32, F64) and np.isfinite(array) and array != 0):
        return f"tl.full([], {array.item()!r}, {type_name(dtype)})"
    bits = np.dtype(f"u{dtype.itemsize}")  # a literal would lose a zero's sign
    return f"{literal(array.view(bits), bits)}.to({type_name(dtype)}, bitcast=True)"


def cast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    if not (_has_arithmetic(source) and _has_arithmetic(dtype)):
        raise Unsupported(f"there is no cast from {source} to {dtype}")
    if dtype == BOOL:
        return f"({x} != 0)"
    if source == BOOL or (is_float(source) and is_integer(dtype) and dtype.itemsize < 8):
        x = f"{x}.to({type_name(U8 if source == BOOL else I64)})"  # a float wraps, as in `convert`
    return f"{x}.to({type_name(dtype)})"


def bitcast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    return cast(x, source, dtype) if BOOL in (source, dtype) else f"{x}.to({type_name(dtype)}, bitcast=True)"


def apply(function: str, dtype: np.dtype, *operands: str) -> str:
    """`dtype` is the operands'."""
    a, b, listed = operands[0], operands[-1], ", ".join(operands)
    if dtype == BOOL and function in ("min", "max"):
        return f"{a} {'&' if function == 'min' else '|'} {b}"
    if dtype == BOOL and function in ("less", "less_equal"):
        a, b = cast(a, BOOL, U8), cast(b, BOOL, U8)
    if function in _OPERATORS:
        return f"{a} {_OPERATORS[function]} {b}"
    if dtype == F32 and function in _FOR_FLOAT32:
        return f"{_FOR_FLOAT32[function]}({listed})"
    match function:
        case "min" | "max":
            return f"tl.{function}imum({listed}, {_PROPAGATING})"
        case "abs":
            return f"tl.abs({a})"
        case "not":
            return f"{a} ^ {literal(~np.zeros((), dtype), dtype)}"
        case "neg":
            return f"{a} * -1.0" if is_float(dtype) else f"-{a}"  # Triton's negation subtracts from zero
        case "shift_left" | "shift_right":
            return _shift(function, dtype, a, b)
        case "div" | "rem" if is_integer(dtype):
            return _integer_division(function, dtype, a, b)
        case "div":
            return f"{a} / {b}"
        case "softplus":
            return f"tl.maximum({a}, {literal(0, dtype)}) + libdevice.log1p(libdevice.exp(-tl.abs({a})))"
    return f"libdevice.{_LIBDEVICE[function]}({listed})"


def fold(combine: str, dtype: np.dtype, x: str) -> str:
    """A tile combined along its second dimension."""
    if dtype == BOOL:
        return cast(fold(combine, U8, cast(x, BOOL, U8)), U8, BOOL)
    return f"tl.reduce({x}, 1, fold_{combine}, keep_dims=True)"


def _shift(function: str, dtype: np.dtype, a: str, b: str) -> str:
    bits = 8 * dtype.itemsize
    in_range = f"{b}.to(tl.uint{bits}, bitcast=True) < {bits}"
    if function == "shift_right" and dtype.kind == "i":
        return f"{a} >> tl.where({in_range}, {b}, {literal(bits - 1, dtype)})"
    return f"tl.where({in_range}, {a} {'<<' if function == 'shift_left' else '>>'} {b}, {literal(0, dtype)})"


def _integer_division(function: str, dtype: np.dtype, a: str, b: str) -> str:
    """A zero divisor gives some value, and the minimum over -1 wraps. Both would be undefined."""
    undefined = f"({b} == 0) | ({b} == -1)" if dtype.kind == "i" else f"{b} == 0"
    result = f"{a} {'//' if function == 'div' else '%'} tl.where({undefined}, {literal(1, dtype)}, {b})"
    return f"tl.where({b} == -1, -{a}, {result})" if function == "div" and dtype.kind == "i" else result
