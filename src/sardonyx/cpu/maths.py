"""Transcendental functions on float32 vectors, within a few units in the last place over the whole range."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from ..plan.dtypes import F32, F64, I32
from ..plan.functions import FLOAT_FUNCTIONS
from .builder import Variable
from .values import Value, gather_lanes

_INSTRUCTIONS = {"sqrt", "floor", "ceil", "round"}
_LN2_HIGH = 355 / 512  # few enough bits that a product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_ROUNDER = 1.5 * 2**23 + 127  # adding it leaves the nearest integer, with the exponent's bias, in the low bits


def is_costly(function: str) -> bool:
    return function in FLOAT_FUNCTIONS and function not in _INSTRUCTIONS


def apply(function: str, *operands: Value) -> Value:
    """Any function of `plan.functions`."""
    if not is_costly(function):
        return operands[0].call(function, *operands)
    if function == "softplus":
        [x] = operands
        return x.max(0) + apply("log1p", apply("exp", -abs(x)))
    if operands[0].dtype == F32 and function in _VECTORISED:
        return _VECTORISED[function](*operands)
    return _from_libm(function, *operands)


def _from_libm(function: str, *operands: Value) -> Value:
    first, width = operands[0], max(operand.width for operand in operands)
    name = function + "f" * (first.dtype == F32)
    return gather_lanes(
        [first.function.call(name, first.dtype, 1, *(x.lane(lane) for x in operands)) for lane in range(width)]
    )


def _fit(
    f: Callable[[float], float], low: float, high: float, degree: int, weight: Callable[[float], float] = lambda _: 1
) -> list[float]:
    """Polynomial coefficients, highest first. Least squares on Chebyshev's points is close to the best in the worst case."""
    points = (low + high) / 2 + (high - low) / 2 * np.cos(np.pi * (np.arange(64) + 0.5) / 64)
    fitted = np.polynomial.Polynomial.fit(points, [f(x) for x in points], degree, w=[weight(x) for x in points])
    return fitted.convert().coef[::-1].tolist()


@functools.cache
def _coefficients(function: str) -> list[float]:
    match function:
        case "exp":
            return _fit(lambda r: (math.expm1(r) - r) / r**2, -0.35, 0.35, 4)
        case "log":
            return _fit(lambda f: (math.log1p(f) - f) / f**2, 0.5**0.5 - 1, 2**0.5 - 1, 8)
        case "erf":
            return _fit(lambda x: math.log(math.erfc(x)) / x, 0, 4, 8, lambda x: x * math.erfc(x) / math.erf(x) + 1e-5)
    return _fit(lambda square: (math.sin(square**0.5) / square**0.5 - 1) / square, 0, 2.5, 4)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    return functools.reduce(lambda total, c: total.fma(x, c), coefficients[2:], x.fma(coefficients[0], coefficients[1]))


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """`q` and `n` such that exp(x) is (1 + q) * 2**n. `n` has the exponent's bias added, and junk above its ninth bit."""
    rounded = x.fma(1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    r = n.fma(-_LN2_LOW, n.fma(-_LN2_HIGH, x))
    return (_polynomial(r, _coefficients("exp")) * r).fma(r, r), rounded.bitcast(I32)


def _power_of_two(biased: Value) -> Value:
    return (biased << 23).bitcast(F32)


def _exp(x: Value) -> Value:
    q, n = _exp_parts(x.max(-104).min(89))
    # Scaling in two halves reaches both the denormals and infinity.
    doubly_biased = n - (int(np.float32(_ROUNDER).view(I32)) - 254)
    half = doubly_biased >> 1
    scale = _power_of_two(half)
    return q.fma(scale, scale) * _power_of_two(doubly_biased - half)


def _moderate_expm1(x: Value) -> Value:
    q, n = _exp_parts(x)
    scale = _power_of_two(n)
    return q.fma(scale, scale - 1)


def _expm1(x: Value) -> Value:
    return (x > 20).choose(_exp(x), _moderate_expm1(x.max(-20)))


def _tanh(x: Value) -> Value:
    e = _moderate_expm1(abs(x).min(10) * 2)
    return (e / (e + 2)).intrinsic("copysign", x)


def tanh_of_softplus(x: Value) -> Value:
    """tanh(log(1 + exp(x))), the heart of Mish, with one exponential in place of three functions."""
    q, n = _exp_parts(x.max(-88).min(20))
    scale = _power_of_two(n)
    e = q.fma(scale, scale)
    numerator = e * (e + 2)
    return numerator / (numerator + 2)


def _erf(x: Value) -> Value:
    a = abs(x).min(4)
    return _moderate_expm1(a * _polynomial(a, _coefficients("erf"))).intrinsic("copysign", x)


def _log(x: Value) -> Value:
    tiny = x < 2.0**-126
    root_half = int(np.float32(0.5**0.5).view(I32))
    bits = tiny.choose(x * 2.0**23, x).bitcast(I32) - root_half
    exponent = (bits >> 23).cast(F32)
    exponent = tiny.choose(exponent - 23, exponent)
    f = ((bits & 0x7FFFFF) + root_half).bitcast(F32) - 1
    result = exponent.fma(_LN2_HIGH, exponent.fma(_LN2_LOW, (_polynomial(f, _coefficients("log")) * f).fma(f, f)))
    unusual = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, unusual)


def _log1p(x: Value) -> Value:
    u = x + 1
    # The ratio makes up for what rounding took from `u`.
    return (u.equals(1) | u.equals(math.inf)).choose(x, _log(u) * (x / (u - 1)))


def _wave(function: str, x: Value) -> Value:
    """The sine or cosine. Reduction in float64 serves up to 2**24; beyond that the C library does."""
    phase = 0.5 if function == "cos" else 0.0
    wide = x.cast(F64)
    turns = wide.fma(1 / math.pi, phase).apply("round")
    pi_high = float(np.float32(math.pi))
    r = (turns - phase).fma(pi_high - math.pi - math.sin(math.pi), (turns - phase).fma(-pi_high, wide)).cast(F32)
    square = r * r
    sine = (_polynomial(square, _coefficients("sin")) * square).fma(r, r)
    result = Variable((sine.bitcast(I32) ^ (turns.cast(I32) << 31)).bitcast(F32))
    huge = abs(x) > 2.0**24
    with x.function.when(huge.any()):
        result.set(huge.choose(_from_libm(function, x), result.get()))
    return result.get()


_VECTORISED: dict[str, Callable[..., Value]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "erf": _erf,
    "sin": functools.partial(_wave, "sin"),
    "cos": functools.partial(_wave, "cos"),
}
