"""Conversion between element types."""

import numpy as np
from onnx import TensorProto

from ...errors import InvalidArgument, require
from ...graph.tensors import dtype_of
from ...symbolic.dtypes import BOOL, F64, I64, SMALL_INTEGERS, STRING, U8, U64, bit_width, is_integer, is_native
from ...symbolic.expr import Expr
from ...tensors.conversions import ROUND_MODES, converted, widened
from ...tensors.tensor import Constant, Tensor, elementwise, tabulate
from ..registry import op


def convert(x: Tensor, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    """Cast between any two types, including strings and the small floats that `Tensor.cast` does not handle."""
    require(round_mode in ROUND_MODES, f"round_mode must be 'up', 'down' or 'nearest', not {round_mode!r}")
    if x.dtype == dtype:
        return x
    require("c" not in (x.dtype.kind, dtype.kind), f"there is no cast from {x.dtype} to {dtype}")
    if x.dtype == STRING:
        x = Constant(_parsed(x.value(), dtype))
    if dtype == STRING:  # Generated code cannot hold strings, so the node is evaluated again on the host.
        return Constant(_printed(elementwise(widened, x).value())) if x.is_constant else x.cast(STRING)
    return tabulate(x.shape, lambda *i: converted(x[i], dtype, bool(saturate), round_mode))


def _parsed(texts: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Parse strings into the widest type of `dtype`'s kind."""
    try:
        if not is_integer(dtype) and dtype not in SMALL_INTEGERS:
            return texts.astype(F64)
        try:
            return texts.astype(U64 if dtype == U64 else I64)
        except ValueError:  # some have a fraction or an exponent; the others must not lose digits to a float
            whole = np.char.isdigit(np.char.lstrip(texts.astype(str), " +-"))
            truncated = np.frompyfunc(int, 1, 1)(texts.astype(F64))
            return np.where(whole, texts, truncated).astype(U64 if dtype == U64 else I64)
    except (ValueError, OverflowError) as error:
        raise InvalidArgument(f"a string is not a number of type {dtype}: {error}") from None


def _printed(numbers: np.ndarray) -> np.ndarray:
    """Format numbers as ONNX Runtime does."""
    if numbers.dtype.kind in "biu":
        return (numbers.view(U8) if numbers.dtype == BOOL else numbers).astype(str).astype(STRING)
    texts = np.asarray(np.char.mod("%.8g", numbers.astype(F64)), STRING).reshape(numbers.shape)
    for plain, reserved in ("nan", "NaN"), ("inf", "INF"), ("-inf", "-INF"):
        texts[texts == plain] = reserved
    return texts


@op("Cast")
def cast_by_name(x: Tensor, *, to: str) -> Tensor:
    require(to in TensorProto.DataType.keys(), f"{to!r} is not an element type")  # noqa: SIM118
    return cast(x, to=TensorProto.DataType.Value(to))


@op("Cast", since=6)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, dtype_of(to), saturate, round_mode)


@op("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return convert(x, like.dtype, saturate, round_mode)


@op("BitCast")
def bit_cast(x: Tensor, *, to: int) -> Tensor:
    dtype = dtype_of(to)
    require(
        STRING not in (x.dtype, dtype) and bit_width(x.dtype) == bit_width(dtype),
        f"the bits of {x.dtype} cannot be read as {dtype}",
    )
    if x.is_constant and not is_native(dtype):
        return Constant(x.value().view(dtype))

    def reinterpreted(v: Expr) -> Expr:
        if BOOL in (v.dtype, dtype):  # generated code holds a bool in one bit
            v = v.cast(U8) if v.dtype == BOOL else v.bitcast(U8)
        return v.cast(BOOL) if dtype == BOOL else v.bitcast(dtype)

    return tabulate(x.shape, lambda *i: reinterpreted(x[i]))
