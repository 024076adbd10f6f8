"""Transcendental functions on vectors, within a few units in the last place over the whole range.

Those built on the exponential and the logarithm serve float32 and float64. The others leave float64 to the C library.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..symbolic.dtypes import F32, F64, I32, I64
from ..symbolic.functions import FLOAT_FUNCTIONS
from .builder import Variable
from .values import Value, gather_lanes

_INSTRUCTIONS = {"sqrt", "floor", "ceil", "round"}
_LN2 = math.log(2)
_LN2_REST = 2.3190468138462996e-17  # This is the part of ln 2 that float64 rounds away.
_SATURATED = 40  # Beyond this, adding exp(-x) to 1 changes nothing.
_DENORMAL_OCTAVES = 24  # float32's denormals span 23 powers of two, and one more rounds up into them.


class _Layout(NamedTuple):
    """The format of a floating-point type."""

    integer: np.dtype
    mantissa: int
    bias: int
    ln2_high: float  # This has so few bits that its product with an exponent is exact.

    @property
    def ln2_low(self) -> float:
        return _LN2 - self.ln2_high + _LN2_REST

    @property
    def rounder(self) -> float:
        """Adding it leaves the nearest integer, with the exponent's bias, in the low bits."""
        return 1.5 * 2**self.mantissa + self.bias


_LAYOUTS = {F32: _Layout(I32, 23, 127, 355 / 512), F64: _Layout(I64, 52, 1023, round(_LN2 * 2**32) / 2**32)}


def is_costly(function: str) -> bool:
    return function in FLOAT_FUNCTIONS and function not in _INSTRUCTIONS


def apply(function: str, *operands: Value) -> Value:
    """Generate any function of `symbolic.functions`."""
    if not is_costly(function):
        return operands[0].call(function, *operands)
    if function in _FOR_BOTH_TYPES:
        return _FOR_BOTH_TYPES[function](*operands)
    if operands[0].dtype == F32:
        return _FOR_FLOAT32[function](*operands)
    if function == "normal_cdf":
        return _from_libm("erfc", operands[0] * -(0.5**0.5)) * 0.5
    return _from_libm(function, *operands)


def _from_libm(function: str, *operands: Value) -> Value:
    first, width = operands[0], max(operand.width for operand in operands)
    name = function + "f" * (first.dtype == F32)
    results = [first.function.call(name, first.dtype, 1, *(x.lane(lane) for x in operands)) for lane in range(width)]
    return gather_lanes(results)


def _fit(
    f: Callable[[float], float], low: float, high: float, degree: int, weight: Callable[[float], float] = lambda _: 1
) -> list[float]:
    """Fit a polynomial, highest degree first. Least squares on Chebyshev points nearly minimises the worst error."""
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(64) + 0.5) / 64)
    fitted = np.polynomial.Polynomial.fit(points, [f(x) for x in points], degree, w=[weight(x) for x in points])
    return fitted.convert().coef[::-1].tolist()


@functools.cache
def _coefficients(function: str) -> list[float]:
    """Returns the polynomial that approximates a function in float32."""
    match function:
        case "exp":
            return _fit(lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 4)
        case "exp2":
            return _fit(lambda r: (2**r - 1) / r, -0.5, 0.5, 4, lambda r: abs(r) / 2**r)
        case "log":
            return _fit(lambda f: (math.log1p(f) - f) / f**2, 0.5**0.5 - 1, 2**0.5 - 1, 8)
        case "erf":
            return _fit(lambda x: math.log(math.erfc(x)) / x, 0, 4, 8, lambda x: x * math.erfc(x) / math.erf(x) + 1e-5)
        case "normal_cdf":
            tails = lambda x: math.erfc(x * 0.5**0.5)  # noqa: E731
            return _fit(lambda x: math.log2(tails(x)) / x, 0, 7, 9, lambda x: x * (tails(x) ** 0.5 + 1e-3))
        case "atan":
            return _fit(lambda square: (math.atan(square**0.5) / square**0.5 - 1) / square, 0, 1, 7, lambda s: s + 0.01)
    return _fit(lambda square: (math.sin(square**0.5) / square**0.5 - 1) / square, 0, 2.5, 4)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, c: total.fma(x, c), coefficients[2:], x.fma(coefficients[0], coefficients[1]))


def _bits_of(number: float, dtype: np.dtype) -> int:
    return int(np.array(number, dtype).view(_LAYOUTS[dtype].integer))


def _reduced(x: Value, lift: int = 0) -> tuple[Value, Value]:
    """Split x into r + n ln 2 with a small `r`. `n` has `lift` and the bias added, and junk in its high bits."""
    layout = _LAYOUTS[x.dtype]
    rounded = x.fma(1 / _LN2, layout.rounder + lift)
    n = rounded - (layout.rounder + lift)
    return n.fma(-layout.ln2_low, n.fma(-layout.ln2_high, x)), rounded.bitcast(layout.integer)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """Returns `q` and `n` such that exp(x) is (1 + q) * 2**n."""
    r, n = _reduced(x)
    series = _coefficients("exp") if x.dtype == F32 else [1 / math.factorial(k) for k in range(13, 1, -1)]
    return (_polynomial(r, series) * r).fma(r, r), n


def _power_of_two(biased: Value) -> Value:
    dtype = F32 if biased.dtype == I32 else F64
    return (biased << _LAYOUTS[dtype].mantissa).bitcast(dtype)


def _exp(x: Value, halvings: int = 0) -> Value:
    layout = _LAYOUTS[x.dtype]
    q, n = _exp_parts(x.max(-(layout.bias + layout.mantissa + 1) * _LN2).min((layout.bias + 3) * _LN2))
    # Scaling in two halves reaches both the denormals and infinity.
    doubly_biased = n - (_bits_of(layout.rounder, x.dtype) - 2 * layout.bias + halvings)
    half = doubly_biased >> 1
    scale = _power_of_two(half)
    return q.fma(scale, scale) * _power_of_two(doubly_biased - half)


def _quick_exp_parts(x: Value, factor: float, lift: int) -> tuple[Value, Value]:
    """Returns `factor * (1 + q)` and `n + lift` for float32, faster and a little less exactly than `_exp_parts`."""
    r, n = _reduced(x, lift)
    return _polynomial(r, [factor * c / _LN2 ** (5 - k) for k, c in enumerate([*_coefficients("exp2"), 1])]), n


def _decay(x: Value) -> Value:
    if x.dtype == F64:
        return _exp(x)
    # Both factors are normal where their product is not, and at the bound the power of two is exactly 0.
    least = -(_LAYOUTS[F32].bias + _DENORMAL_OCTAVES) * _LN2
    mantissa, n = _quick_exp_parts(x.max(least), 2.0**-_DENORMAL_OCTAVES, _DENORMAL_OCTAVES)
    return mantissa * _power_of_two(n)


def one_plus_exp(x: Value) -> Value:
    """Returns 1 + exp(x) for float32. It need not get denormals right, since they vanish beside the 1."""
    doubled, n = _quick_exp_parts(x.max(-80).min(89), 2, -1)
    return doubled.fma(_power_of_two(n), 1)


def inverse_of_one_plus_exp(x: Value) -> Value:
    """Returns 1 / (1 + exp(x)) for float32. Both sides are scaled down, to overflow only once the result is 0."""
    unit, greatest = 2.0**-_DENORMAL_OCTAVES, (_LAYOUTS[F32].bias + 1 + _DENORMAL_OCTAVES) * _LN2
    mantissa, n = _quick_exp_parts(x.max(-_SATURATED).min(greatest), 1, -_DENORMAL_OCTAVES)
    return unit / mantissa.fma(_power_of_two(n), unit)


def _moderate_expm1(x: Value) -> Value:
    q, n = _exp_parts(x)
    scale = _power_of_two(n)
    return q.fma(scale, scale - 1)


def _expm1(x: Value) -> Value:
    q, n = _exp_parts(x.max(-_SATURATED).min((_LAYOUTS[x.dtype].bias + 1.25) * _LN2))
    large = x > _SATURATED  # The last doubling is put off, so that the scale itself does not overflow.
    scale = _power_of_two(large.choose(n - 1, n))
    result = q.fma(scale, scale - 1)
    return large.choose(result + result, result).intrinsic("copysign", x)


def _sinh(x: Value) -> Value:
    a = abs(x)
    e = _moderate_expm1(a.min(_SATURATED))
    return (a > _SATURATED).choose(_exp(a, halvings=1), (e + e / (e + 1)) * 0.5).intrinsic("copysign", x)


def _cosh(x: Value) -> Value:
    half = _exp(abs(x), halvings=1)
    return half + 0.25 / half


def _tanh(x: Value) -> Value:
    e = _moderate_expm1((abs(x) * 2).min(_SATURATED))
    return (e / (e + 2)).intrinsic("copysign", x)


def tanh_of_softplus(x: Value) -> Value:
    """Returns tanh(log(1 + exp(x))) for float32, as Mish needs it, with one exponential in place of three functions."""
    e = _decay(x.min(20))
    numerator = e * (e + 2)
    return numerator / (numerator + 2)


def _erf(x: Value) -> Value:
    a = abs(x).min(4)
    return _moderate_expm1(a * _polynomial(a, _coefficients("erf"))).intrinsic("copysign", x)


def _normal_cdf(x: Value) -> Value:
    """The tail is 2 to the power of a polynomial, which keeps five digits down to 1e-12 and falls to zero beyond."""
    coefficients, rounder = [*_coefficients("normal_cdf"), -1], _LAYOUTS[F32].rounder
    grid = np.linspace(0, 14, 1000)
    vanishing = float(np.interp(127, -np.polyval(coefficients, grid), grid))
    power = _polynomial(abs(x).min(vanishing), coefficients)
    rounded = power + rounder
    tail = _polynomial(power - (rounded - rounder), [*_coefficients("exp2"), 1]) * _power_of_two(rounded.bitcast(I32))
    return (x < 0).choose(tail, 1 - tail)


def _log(x: Value) -> Value:
    layout = _LAYOUTS[x.dtype]
    tiny = x < 2.0 ** (1 - layout.bias)
    root_half = _bits_of(0.5**0.5, x.dtype)
    bits = tiny.choose(x * 2.0**layout.mantissa, x).bitcast(layout.integer) - root_half
    exponent = (bits >> layout.mantissa).cast(I32).cast(x.dtype)
    exponent = tiny.choose(exponent - layout.mantissa, exponent)
    f = ((bits & ((1 << layout.mantissa) - 1)) + root_half).bitcast(x.dtype) - 1
    if x.dtype == F32:
        near_one = (_polynomial(f, _coefficients("log")) * f).fma(f, f)
    else:  # Here log(1 + f) is 2 atanh(s), and 2 s is f - s f.
        s = f / (f + 2)
        near_one = s.fma(_polynomial(s * s, [2 / k for k in range(21, 1, -2)]).fma(s * s, -f), f)
    result = exponent.fma(layout.ln2_high, exponent.fma(layout.ln2_low, near_one))
    unusual = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, unusual)


def _log1p(x: Value) -> Value:
    u = x + 1
    # The ratio makes up for what rounding took from `u`.
    return (u.equals(1) | u.equals(math.inf)).choose(x, _log(u) * (x / (u - 1)))


def _hyperbolic_angle(a: Value, excess: Value) -> Value:
    """Returns log(1 + excess). For a large `a` that equals log(2 a), which is used since `excess` may overflow."""
    large = a > 2.0**28
    result = _log1p(large.choose(a - 1, excess))
    return large.choose(result + _LN2, result)


def _asinh(x: Value) -> Value:
    a = abs(x)
    return _hyperbolic_angle(a, a + a * a / (1 + a.fma(a, 1).apply("sqrt"))).intrinsic("copysign", x)


def _acosh(x: Value) -> Value:
    return _hyperbolic_angle(x, (x < 1).choose(math.nan, (x - 1) + ((x - 1) * (x + 1)).apply("sqrt")))


def _atanh(x: Value) -> Value:
    a = abs(x)
    return (_log1p((a + a) / (1 - a)) * 0.5).intrinsic("copysign", x)


def _pow(x: Value, y: Value) -> Value:
    """Work in float64, since the exponential magnifies the logarithm's error by as much as the result's exponent."""
    q, n = _exp_parts((_log(abs(x).cast(F64)) * y.cast(F64)).max(-110).min(110))
    size = (abs(x).equals(1) | y.equals(0)).choose(1, ((q + 1) * _power_of_two(n)).cast(F32))
    whole = y.apply("floor").equals(y)
    odd = whole & ~((y * 0.5).apply("floor") * 2).equals(y)
    return ((x < 0) & (x > -math.inf) & ~whole).choose(math.nan, odd.choose(size.intrinsic("copysign", x), size))


def _wave(function: str, x: Value) -> Value:
    """Returns the sine or cosine. Range reduction in float64 serves up to 2**24, and the C library beyond that."""
    phase = 0.5 if function == "cos" else 0.0
    wide = x.cast(F64)
    turns = wide.fma(1 / math.pi, phase).apply("round")
    pi_high = float(np.float32(math.pi))
    r = (turns - phase).fma(pi_high - math.pi - math.sin(math.pi), (turns - phase).fma(-pi_high, wide)).cast(F32)
    square = r * r
    sine = (_polynomial(square, _coefficients("sin")) * square).fma(r, r)
    signed = (sine.bitcast(I32) ^ (turns.cast(I32) << 31)).bitcast(F32)
    result = Variable(signed if phase else x.equals(0).choose(x, signed))  # The sine of -0 is -0.
    huge = abs(x) > 2.0**24
    with x.function.when(huge.any()):
        result.set(huge.choose(_from_libm(function, x), result.get()))
    return result.get()


def _angle(rise: Value, run: Value) -> Value:
    """Returns atan(rise / run) for a `run` that is not negative."""
    a = abs(rise)
    steep = a > run
    ratio = steep.choose(run, a) / steep.choose(a, run)
    square = ratio * ratio
    angle = (_polynomial(square, _coefficients("atan")) * square).fma(ratio, ratio)
    return steep.choose(math.pi / 2 - angle, angle).intrinsic("copysign", rise)


_FOR_BOTH_TYPES: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "decay": _decay,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "softplus": lambda x: x.max(0) + _log1p(_exp(-abs(x))),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": _asinh,
    "acosh": _acosh,
    "atanh": _atanh,
}

_FOR_FLOAT32: dict[str, Callable[..., Value]] = {
    "pow": _pow,
    "erf": _erf,
    "normal_cdf": _normal_cdf,
    "sin": functools.partial(_wave, "sin"),
    "cos": functools.partial(_wave, "cos"),
    "tan": lambda x: _wave("sin", x) / _wave("cos", x),
    "asin": lambda x: _angle(x, ((1 - x) * (1 + x)).apply("sqrt")),
    "acos": lambda x: _angle((1 - x).apply("sqrt"), (1 + x).apply("sqrt")) * 2,
    "atan": lambda x: _angle(x, x.function.const(1, F32)),
}
