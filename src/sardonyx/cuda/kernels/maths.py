"""The functions of `symbolic.functions` and the casts, spelled in Triton. Operands are names of variables."""

from typing import Any

import numpy as np

from ...errors import Unsupported
from ...symbolic.dtypes import BF16, BOOL, F32, F64, I64, U8, is_float, is_integer

_ARITHMETIC = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"}
_OPERATORS = _ARITHMETIC | {"less": "<", "less_equal": "<=", "equal": "=="}
_LIBDEVICE_NAMES = {"round": "rint", "normal_cdf": "normcdf", "rem": "fmod", "decay": "exp"}
# Triton's own division and square root of float32 are approximate.
_FOR_FLOAT32 = {"div": "tl.div_rn", "sqrt": "tl.sqrt_rn", "decay": "tl.exp"}


def _has_arithmetic(dtype: np.dtype) -> bool:
    return is_float(dtype) or is_integer(dtype) or dtype == BOOL


def type_name(dtype: np.dtype) -> str:
    """Types with no arithmetic of their own are carried as bytes."""
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.name}" if _has_arithmetic(dtype) else "tl.uint8"


def stored_type(dtype: np.dtype) -> str:
    """Returns the type that memory holds, as Triton's signatures spell it."""
    if not (is_float(dtype) or is_integer(dtype)):
        return "u8"
    return f"{'bf' if dtype == BF16 else 'fp' if is_float(dtype) else dtype.kind}{8 * dtype.itemsize}"


def literal(value: Any, dtype: np.dtype) -> str:
    array = np.asarray(value, dtype)
    if is_integer(dtype) or dtype == BOOL or (dtype in (F32, F64) and np.isfinite(array) and array != 0):
        return f"tl.full([], {array.item()!r}, {type_name(dtype)})"
    bits = np.dtype(f"u{dtype.itemsize}")  # A float literal would lose the sign of a zero.
    return f"{literal(array.view(bits), bits)}.to({type_name(dtype)}, bitcast=True)"


def cast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    if not (_has_arithmetic(source) and _has_arithmetic(dtype)):
        raise Unsupported(f"there is no cast from {source} to {dtype}")
    if dtype == BOOL:
        return f"({x} != 0)"
    if source == BOOL or (is_float(source) and is_integer(dtype) and dtype.itemsize < 8):
        x = f"{x}.to({type_name(U8 if source == BOOL else I64)})"  # Floats wrap, as they do on the CPU.
    return f"{x}.to({type_name(dtype)})"


def bitcast(x: str, source: np.dtype, dtype: np.dtype) -> str:
    return cast(x, source, dtype) if BOOL in (source, dtype) else f"{x}.to({type_name(dtype)}, bitcast=True)"


def apply(function: str, dtype: np.dtype, *operands: str) -> str:
    """Spell an elementwise function of operands that have the type `dtype`."""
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
            return f"tl.{function}imum({listed}, propagate_nan=tl.PropagateNan.ALL)"
        case "abs":
            return f"tl.abs({a})"
        case "not":
            return f"{a} ^ {literal(~np.zeros((), dtype), dtype)}"
        case "neg":
            return f"{a} * -1.0" if is_float(dtype) else f"-{a}"  # Triton's negation would leave a zero positive.
        case "shift_left" | "shift_right":
            return _shift(function, dtype, a, b)
        case "div" | "rem" if is_integer(dtype):
            return _integer_division(function, dtype, a, b)
        case "div":
            return f"{a} / {b}"
        case "softplus":
            return f"tl.maximum({a}, {literal(0, dtype)}) + libdevice.log1p(libdevice.exp(-tl.abs({a})))"
    return f"libdevice.{_LIBDEVICE_NAMES.get(function, function)}({listed})"


# Reductions use these functions, because `tl.max` would drop a NaN and `tl.sum` would widen integers.
PRELUDE = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n" + "".join(
    f"\n@triton.jit\ndef fold_{combine}(a, b):\n    return {apply(combine, F32, 'a', 'b')}\n"
    for combine in ("add", "mul", "min", "max")
)


def fold(combine: str, dtype: np.dtype, x: str) -> str:
    """Reduce a tile along its second dimension."""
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
    """Avoid undefined behaviour: dividing by zero gives some value, and dividing the minimum by -1 wraps."""
    undefined = f"({b} == 0) | ({b} == -1)" if dtype.kind == "i" else f"{b} == 0"
    result = f"{a} {'//' if function == 'div' else '%'} tl.where({undefined}, {literal(1, dtype)}, {b})"
    return f"tl.where({b} == -1, -{a}, {result})" if function == "div" and dtype.kind == "i" else result
