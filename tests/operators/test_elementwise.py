import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import assert_close, make_model, node, normal, oracle, run, session

from sardonyx.errors import InvalidArgument

SPECIAL = [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 2.5, np.inf, -np.inf, np.nan]


def computed(op_type, *arrays, opset=29, **attributes):
    """The result of generated code, after checking that folding agrees with it."""
    given = {f"x{n}": array for n, array in enumerate(arrays)}
    nodes = [node(op_type, " ".join(given), **attributes)]
    [y], [folded] = run(nodes, given, opset=opset), run(nodes, {}, given, opset=opset)
    assert y.dtype == folded.dtype
    if y.dtype.kind in "biu":
        np.testing.assert_array_equal(y, folded)
    else:
        np.testing.assert_allclose(y.astype(float), folded.astype(float), rtol=2e-5, atol=1e-12)
    return y


def pairs(values, dtype):
    return [grid.ravel() for grid in np.meshgrid(*[np.array(values, dtype)] * 2)]


def assert_identical(actual, expected):
    """The signs of zeros count."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))


def assert_within_units(y, expected, units):
    rounded = expected.astype(y.dtype)
    exact = ~np.isfinite(rounded) | (expected == 0)
    assert_identical(y[exact], rounded[exact])
    assert (np.abs(y - expected)[~exact] / np.spacing(np.abs(rounded[~exact]))).max() <= units


def everywhere(rng, dtype):
    bits = np.frombuffer(rng.bytes(40_000 * np.dtype(dtype).itemsize), dtype)
    edges = np.log(np.finfo(dtype).max) + np.linspace(-1, 1, 100)
    near = [rng.uniform(-limit, limit, 10_000) for limit in (1, 12, 800)]
    return np.concatenate([bits, SPECIAL, [np.finfo(dtype).smallest_subnormal], edges, *near], dtype=dtype)


FUNCTIONS = {
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_functions_over_the_whole_range(rng, name, dtype):
    x = everywhere(rng, dtype)
    [y] = run([node(name, "x")], {"x": x}, opset=29)
    assert_within_units(y, FUNCTIONS[name](x.astype(np.longdouble)), 4)


@np.errstate(all="ignore")
def test_pow_over_the_whole_range(rng):
    x = everywhere(rng, np.float32)
    exponents = np.concatenate([rng.uniform(-100, 100, x.size) / np.log(np.abs(x)), rng.integers(-9, 9, x.size)])
    special = pairs([*SPECIAL, 1e-45, 2**24 - 1, 2**24, 3e38], np.float32)
    x, e = np.concatenate([x, x, special[0]]), np.concatenate([exponents, special[1]], dtype=np.float32)
    [y] = run([node("Pow", "x e")], {"x": x, "e": e})
    assert_within_units(y, np.power(x.astype(float), e.astype(float)), 0.51)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 4, -1, -2, -3, 0.5, -0.5, 1.5])
@np.errstate(all="ignore")
def test_pow_with_a_constant_exponent(rng, exponent):
    x = np.concatenate([SPECIAL, normal(rng, 50)], dtype=np.float32)
    [y] = run([node("Pow", "x e")], {"x": x}, {"e": np.float32(exponent)})
    assert_within_units(y, np.power(x.astype(float), np.full(x.size, float(exponent))), 4)


@pytest.mark.parametrize("exponent_type", [np.int64, np.int8, np.float32])
def test_pow_of_integers_is_exact(exponent_type):
    cases = [(3, 39), (-7, 21), (2, 62), (-2, 63), (2**31 + 1, 2), (0, 0), (-1, 101), (1, 127), (0, 64), (2**62 + 1, 1)]
    inverses = [(-1, -3), (-1, -4), (1, -1), (2, -1), (-5, -2)]
    base, exponent = np.array(cases + inverses).T
    y = computed("Pow", base, exponent.astype(exponent_type))
    assert y.tolist() == [a**b for a, b in cases] + [-1, 1, 1, 0, 0]


def test_pow_keeps_the_digits_of_a_wider_exponent():
    assert computed("Pow", np.float32([-1]), np.int64([2**40 + 1])) == -1
    assert computed("Pow", np.float16([-1]), np.float32([4097])) == -1
    assert computed("Pow", np.int32([16, 10]), np.float32([0.5, 1.5])).tolist() == [4, 31]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_gelu_keeps_its_digits_in_the_lower_tail(dtype):
    x = np.concatenate([np.linspace(-15, 15, 3001), [1e-30, -1e-30, 1e30, -1e30, np.inf, np.nan]], dtype=dtype)
    expected = np.array([v * math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    y, is_single = computed("Gelu", x), dtype == np.float32
    np.testing.assert_allclose(y, expected, rtol=4e-5 if is_single else 1e-13, atol=1e-12 if is_single else 0)
    np.testing.assert_allclose(y[x > -1], expected[x > -1], rtol=5e-7)


ACTIVATIONS = [
    ("Elu", {"alpha": 0.5}, lambda x: np.where(x < 0, 0.5 * np.expm1(x), x)),
    ("Selu", {"alpha": 2.0, "gamma": 3.0}, lambda x: 3 * np.where(x < 0, 2 * np.expm1(x), x)),
    ("Celu", {"alpha": 2.0}, lambda x: np.maximum(x, 0) + np.minimum(0, 2 * np.expm1(x / 2))),
    ("Celu", {"alpha": -64.0}, lambda x: np.maximum(x, 0) + np.minimum(0, -64 * np.expm1(x / -64))),
    ("Swish", {"alpha": 0.5}, lambda x: x / (1 + np.exp(-x / 2))),
    ("Softsign", {}, lambda x: x / (1 + np.abs(x))),
    ("Sign", {}, np.sign),
    ("ThresholdedRelu", {"alpha": 0.5}, lambda x: np.where(x > 0.5, x, 0)),
    ("Shrink", {"bias": 0.25}, lambda x: np.where(np.abs(x) > 0.5, x - 0.25 * np.sign(x), 0)),
    ("Gelu", {"approximate": "tanh"}, lambda x: x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float64, 1e-13), (bfloat16, 2**-8)])
@pytest.mark.parametrize(("name", "attributes", "function"), ACTIVATIONS)
@np.errstate(all="ignore")
def test_activations(rng, name, attributes, function, dtype, tolerance):
    x = np.concatenate([SPECIAL, [1e-20, -1e-20, 1e30, -1e30, 200, -200], 2 * normal(rng, 200)]).astype(dtype)
    [y] = run([node(name, "x", **attributes)], {"x": x}, opset=29)
    assert y.dtype == dtype
    np.testing.assert_allclose(y.astype(float), function(x.astype(float)), rtol=tolerance, atol=1e-30)


@pytest.mark.parametrize(
    ("name", "inputs"), [("Gelu", "x"), ("BiasGelu", "x b"), ("FastGelu", "x"), ("FastGelu", "x b"), ("QuickGelu", "x")]
)
def test_microsoft_gelus(rng, name, inputs):
    feeds, nodes = {"x": 3 * normal(rng, 2, 5, 19)}, [node(name, inputs, domain="com.microsoft")]
    model = make_model(nodes, feeds, {"b": normal(rng, 19)}, free=[0, 1], domains={"com.microsoft": 1})
    assert_close(session(model).run(None, feeds)[0], oracle(model, feeds)[0], 1e-6)


def test_gated_units_do_not_broadcast(rng):
    with pytest.raises(InvalidArgument, match="second input must have shape"):
        run([node("SwiGLU", "a b")], {"a": normal(rng, 2, 3), "b": normal(rng, 1, 3)}, opset=29)


def test_prelu_before_opset_7_has_a_slope_for_each_channel(rng):
    x, slope = normal(rng, 2, 3, 3, 3), normal(rng, 3)
    assert_close(computed("PRelu", x, slope, opset=6), np.where(x < 0, x * slope[:, None, None], x))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.int64])
@np.errstate(all="ignore")
def test_integer_division_at_the_ends_of_the_range(dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    a, b = pairs([low, high, -7, -2, -1, 1, 2, 7], dtype)
    quotients = [
        abs(u) // abs(v) * (1 if (u < 0) == (v < 0) else -1) for u, v in zip(a.tolist(), b.tolist(), strict=True)
    ]
    assert computed("Div", a, b).tolist() == [low if q > high else q for q in quotients]
    np.testing.assert_array_equal(computed("Mod", a, b), np.mod(a, b))
    np.testing.assert_array_equal(computed("Mod", a, b, fmod=1), np.fmod(a, b))


@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
@pytest.mark.parametrize(("name", "attributes"), [("Div", {}), ("Mod", {}), ("Mod", {"fmod": 1})])
def test_integer_division_by_zero_is_an_error(name, attributes, dtype):
    feeds = {"a": np.ones(37, dtype), "b": np.ones(37, dtype)}
    running = session(make_model([node(name, "a b", **attributes)], feeds))
    assert running.run(None, feeds)[0].tolist() == [name == "Div"] * 37
    feeds["b"][36] = 0
    with pytest.raises(InvalidArgument, match="division by zero"):
        running.run(None, feeds)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@np.errstate(all="ignore")
def test_special_values(dtype):
    a, b = pairs(SPECIAL, dtype)
    assert_identical(computed("Mod", a, b), np.mod(a, b))
    assert_identical(computed("Mod", a, b, fmod=1), np.fmod(a, b))
    np.testing.assert_array_equal(computed("Min", a, b), np.minimum(a, b))
    np.testing.assert_array_equal(computed("Max", a, b, a), np.maximum(a, b))
    np.testing.assert_array_equal(computed("Clip", a, dtype(-1)[...], dtype(2)[...]), np.clip(a, -1, 2))
    np.testing.assert_array_equal(computed("Clip", a, dtype(0)[...]), np.clip(a, 0, np.finfo(dtype).max))


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int64])
def test_shifts_past_the_width(dtype):
    a, b = pairs([0, 1, 5, 7, 8, 16, 63, 64, 100, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    np.testing.assert_array_equal(computed("BitShift", a, b, direction="LEFT"), a << b)
    np.testing.assert_array_equal(computed("BitShift", a, b, direction="RIGHT"), a >> b)


def test_integers_keep_their_digits():
    x = np.int64([2**62 + 1, -(2**62) - 1, 0])
    assert computed("Sign", x).tolist() == [1, -1, 0]
    assert computed("Shrink", x).tolist() == x.tolist()
    assert computed("Clip", x, np.array(-(2**62))).tolist() == [2**62 + 1, -(2**62), 0]
    assert computed("Sign", np.uint8([0, 200])).tolist() == [0, 1]


def test_strings_compare_and_are_chosen():
    a, b = np.array(["a", "b", ""], object), np.array(["b"], object)
    assert run([node("Equal", "a b", "same"), node("Where", "same a b")], {"a": a, "b": b})[0].tolist() == ["b"] * 3


@pytest.mark.parametrize("shape", [(0, 3), (1, 1), (3, 37)])
def test_every_target(rng, target, guard_pages, shape):
    nodes = [node("Gelu", "x", "g"), node("Cosh", "g", "c"), node("Pow", "c x", "p"), node("Atan", "p")]
    feeds = {"x": normal(rng, *shape)}
    model = make_model(nodes, feeds, free=True)
    assert_close(session(model).run(None, feeds)[0], oracle(model, feeds)[0])
