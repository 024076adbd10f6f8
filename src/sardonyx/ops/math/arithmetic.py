"""Elementwise arithmetic, comparison and logic."""

import functools
import math
from collections.abc import Callable

from ...errors import require
from ...symbolic.dtypes import F32, F64, I32, computed_as, is_integer
from ...symbolic.expr import Expr, check, const, select
from ...tensors.conversions import widened
from ...tensors.tensor import Tensor, elementwise
from ...tensors.views import reshape
from ..nn.centring import subtract_own_mean
from ..registry import op


def _unary(name: str, function: str, stepwise: bool = False) -> None:
    op(name, stepwise=stepwise)(lambda x: x.apply(function))


for _name in ("Abs", "Neg", "Not", "Sqrt", "Exp", "Expm1", "Log", "Log1p"):
    _unary(_name, _name.lower())
for _name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh"):
    _unary(_name, _name.lower())
for _name in ("Floor", "Ceil", "Round"):
    _unary(_name, _name.lower(), stepwise=True)


def _binary(
    name: str,
    function: Callable[[Expr, Expr], Expr],
    stepwise: bool = False,
    special: Callable[[Tensor, Tensor], Tensor | None] = lambda a, b: None,
) -> None:
    """Register a broadcasting operator. `special` may return a more accurate result for operands that it knows."""

    @op(name, since=7, stepwise=stepwise)
    def broadcasting(a: Tensor, b: Tensor) -> Tensor:
        result = special(a, b)
        return elementwise(function, a, b) if result is None else result

    @op(name, stepwise=stepwise)
    def before_opset_7(a: Tensor, b: Tensor, *, broadcast: int = 0, axis: int | None = None) -> Tensor:
        trailing = 0 if axis is None or not broadcast else a.rank - b.rank - axis % max(a.rank, 1)
        return broadcasting(a, reshape(b, b.shape + (1,) * trailing))


def nonzero(divisor: Expr) -> Expr:
    return check(divisor, ~divisor.equals(0), "integer division by zero") if is_integer(divisor.dtype) else divisor


def _integer_power(base: Expr, exponent: Expr) -> Expr:
    """Exponentiate exactly, by squaring. A negative exponent gives 0 unless the base is 1 or -1."""
    inverse = exponent < 0
    base = check(base, ~inverse | ~base.equals(0), "integer division by zero")
    # Past 63 only the parity matters, since all bases but 0, 1 and -1 overflow.
    bits = select(inverse | (exponent > 63), (exponent & 1) + 62, exponent)
    result, square = const(1, base.dtype), base
    for bit in range(6):
        result, square = select(((bits >> bit) & 1).equals(1), result * square, result), square * square
    return select(inverse, select(abs(base).equals(1), result, 0), result)


def _float_power(base: Expr, exponent: Expr) -> Expr:
    known = float(exponent.detail) if exponent.op == "const" else math.nan
    if abs(known) == 0.5:
        root = select(base.equals(-math.inf), math.inf, abs(base.apply("sqrt")))
        return root if known > 0 else 1 / root
    if abs(known) in (0, 1, 2, 3, 4):
        factors = [base if known > 0 else 1 / base] * int(abs(known))
        return functools.reduce(Expr.__mul__, factors) if factors else const(1, base.dtype)
    narrowed = exponent.cast(base.dtype)
    if (
        exponent.dtype.itemsize < 4
        or exponent.dtype == F32
        or (narrowed.op == "const" and float(narrowed.detail) == known)
    ):
        return base.apply("pow", narrowed)
    return base.cast(F64).apply("pow", exponent.cast(F64)).cast(base.dtype)


def _power(base: Expr, exponent: Expr) -> Expr:
    if not is_integer(base.dtype):
        return _float_power(base.cast(computed_as(base.dtype)), exponent).cast(base.dtype)
    if is_integer(exponent.dtype):
        return _integer_power(base, exponent)
    real = exponent.cast(F64)
    whole = real.equals(real.apply("floor")) & (abs(real) < 64)
    exact = _integer_power(base, select(whole, real, 0).cast(I32))
    return select(whole, exact, base.cast(F64).apply("pow", real).cast(base.dtype))


_binary("Add", lambda a, b: a + b)
_binary("Sub", lambda a, b: a - b, special=subtract_own_mean)
_binary("Mul", lambda a, b: a * b)
_binary("Div", lambda a, b: a / nonzero(b))
_binary("Pow", _power)
_binary("Equal", Expr.equals, stepwise=True)
_binary("Less", lambda a, b: a < b, stepwise=True)
_binary("LessOrEqual", lambda a, b: a <= b, stepwise=True)
_binary("Greater", lambda a, b: a > b, stepwise=True)
_binary("GreaterOrEqual", lambda a, b: a >= b, stepwise=True)
_binary("And", lambda a, b: a & b)
_binary("Or", lambda a, b: a | b)
_binary("Xor", lambda a, b: a ^ b)
_binary("BitwiseAnd", lambda a, b: a & b)
_binary("BitwiseOr", lambda a, b: a | b)
_binary("BitwiseXor", lambda a, b: a ^ b)
_unary("BitwiseNot", "not")


@op("BitShift")
def bit_shift(x: Tensor, amount: Tensor, *, direction: str) -> Tensor:
    require(direction in ("LEFT", "RIGHT"), f"direction must be 'LEFT' or 'RIGHT', not {direction!r}")
    return x << amount if direction == "LEFT" else x >> amount


def _floored_remainder(a: Expr, b: Expr) -> Expr:
    """Returns the remainder that has the divisor's sign."""
    rest = a.apply("rem", nonzero(b))
    zero = rest if is_integer(a.dtype) else select(b < 0, -abs(rest), abs(rest))
    return select(rest.equals(0), zero, select((rest < 0) ^ (b < 0), rest + b, rest))


@op("Mod", stepwise=True)
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    require(fmod in (0, 1), f"fmod must be 0 or 1, not {fmod}")
    return elementwise((lambda u, v: u.apply("rem", nonzero(v))) if fmod else _floored_remainder, a, b)


@op("Sign", stepwise=True)
def sign(x: Tensor) -> Tensor:
    return elementwise(lambda v: select(v.is_nan(), v, (v > 0).cast(v.dtype) - (v < 0).cast(v.dtype)), x)


@op("IsNaN", stepwise=True)
def is_nan(x: Tensor) -> Tensor:
    return elementwise(lambda v: widened(v).is_nan(), x)


@op("IsInf", stepwise=True)
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    def test(v: Expr) -> Expr:
        v = widened(v)
        return (v.equals(-math.inf) & bool(detect_negative)) | (v.equals(math.inf) & bool(detect_positive))

    return elementwise(test, x)


@op("Erf")
def erf(x: Tensor) -> Tensor:
    return x.cast(F64).apply("erf").cast(x.dtype) if is_integer(x.dtype) else x.apply("erf")


@op("Reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return 1 / x


@op("Sum", widen=True)
def sum_(first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(Tensor.__add__, rest, first)


@op("Mean", widen=True)
def mean(first: Tensor, *rest: Tensor) -> Tensor:
    return sum_(first, *rest) / (1 + len(rest))


@op("Min")
def min_(first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(Tensor.min, rest, first)


@op("Max")
def max_(first: Tensor, *rest: Tensor) -> Tensor:
    return functools.reduce(Tensor.max, rest, first)


@op("Where")
def where(condition: Tensor, then: Tensor, otherwise: Tensor | int) -> Tensor:
    return elementwise(select, condition, then, otherwise)
