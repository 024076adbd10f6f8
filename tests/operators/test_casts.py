from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from onnx import helper, numpy_helper
from support import make_model, node, oracle, run

from sardonyx.errors import InvalidArgument
from sardonyx.symbolic import dtypes

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

NUMBERS = [*map(np.dtype, "?bBhHiIlLefd"), dtypes.BF16, *dtypes.SMALL_FLOATS, *dtypes.SMALL_INTEGERS]


def cast_node(source, result, dtype, op_type="Cast", **attributes):
    return node(op_type, source, result, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), **attributes)


def cast(x, dtype, op_type="Cast", **attributes):
    """The result of generated code, after checking that folding agrees with it."""
    nodes = [cast_node("x", "y", dtype, op_type, **attributes)]
    [y], [folded] = run(nodes, {"x": x}, opset=28), run(nodes, {}, {"x": x}, opset=28)
    assert y.dtype == dtype
    assert_same(y, folded)
    return y


def assert_same(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert repr(actual.tolist()) == repr(expected.tolist())  # tells the zeros apart, but not the NaNs


def all_values(dtype):
    return np.arange(1 << dtypes.bit_width(dtype)).astype(f"u{dtype.itemsize}").view(dtype)


def around_each_tie(dtype, source):
    """Each value, each midpoint between two, and the neighbours of both."""
    values = all_values(dtype).astype(float)
    values = np.unique(values[np.isfinite(values)])
    values = np.concatenate([values, [2 * values[-1] - values[-2], 2 * values[-1]]])
    points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [0, 1e30, np.inf, np.nan]]).astype(source)
    points = np.concatenate([points, np.nextafter(points, source(np.inf)), np.nextafter(points, source(-np.inf))])
    return np.concatenate([points, -points])


@pytest.mark.parametrize("dtype", [*dtypes.SMALL_FLOATS, *dtypes.SMALL_INTEGERS], ids=str)
def test_every_small_value_widens(guard_pages, dtype):
    x = all_values(dtype)
    assert_same(cast(x, np.float32), x.astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", [t for t in dtypes.SMALL_FLOATS if t != dtypes.E8M0], ids=str)
def test_small_floats_round_to_even(dtype, saturate):
    x, largest = around_each_tie(dtype, np.float32), float(ml_dtypes.finfo(dtype).max)
    x = x if dtype in dtypes.FLOAT8 else x[~np.isnan(x)]
    assert_same(cast(x, dtype, saturate=saturate), (np.clip(x, -largest, largest) if saturate else x).astype(dtype))


@pytest.mark.parametrize("source", [np.float32, np.float64])
@pytest.mark.parametrize("round_mode", ["up", "down", "nearest"])
def test_e8m0(source, round_mode):
    x = np.abs(around_each_tie(dtypes.E8M0, source))
    inside = (x >= 2.0**-127) & (x <= 2.0**127)
    expected = numpy_helper.to_float8e8m0(np.clip(x, 2.0**-127, 2.0**127), True, round_mode)
    assert_same(cast(x, dtypes.E8M0, round_mode=round_mode), expected)
    expected[~inside] = np.nan
    assert_same(cast(x, dtypes.E8M0, round_mode=round_mode, saturate=0), expected)


@pytest.mark.parametrize("dtype", [dtypes.F16, dtypes.BF16, dtypes.E5M2], ids=str)
def test_float64_is_rounded_once(dtype):
    values = all_values(dtype).astype(float)
    values = np.unique(values[np.isfinite(values)])
    below, above = values[:-1:7], values[1::7]
    ties = (below + above) / 2
    y = cast(np.stack([np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)]), dtype)
    np.testing.assert_array_equal(y.astype(float), [below, above])
    assert_same(cast(np.array([1e300, -np.inf, np.nan]), dtype, saturate=0), np.array([np.inf, -np.inf, np.nan], dtype))


@pytest.mark.parametrize(("source", "power"), [(np.int32, 30), (np.int64, 62), (np.uint64, 63)])
def test_integers_are_rounded_once(source, power):
    tie = 2**power + 2 ** (power - 8)
    y = cast(np.array([tie - 1, tie, tie + 1], source), dtypes.BF16)
    assert [Fraction(v) for v in y.astype(float)] == [2**power, 2**power, 2**power + 2 ** (power - 7)]


@pytest.mark.parametrize("source", NUMBERS, ids=str)
def test_every_pair_of_types(source):
    nodes = [cast_node("x", f"y{n}", dtype) for n, dtype in enumerate([*NUMBERS, object])]
    *numbers, text = run(nodes, {"x": np.ones(2, source)}, outputs=[n.output[0] for n in nodes], opset=28)
    assert [(y.dtype, y.astype(float).tolist()) for y in numbers] == [(dtype, [1, 1]) for dtype in NUMBERS]
    assert text.tolist() == ["1", "1"]
    assert_same(cast(text, source), np.ones(2, source))


def test_integers_wrap():
    x = np.arange(-300, 300, 7, np.int16)
    for dtype in np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint2:
        assert_same(cast(x, dtype), x.astype(dtype))


@pytest.mark.parametrize(
    "chain", [("i", "f"), ("e", "f"), ("?", "f"), ("i", "b", "l"), ("i", "B", "f"), (dtypes.BF16, "d"), ("l", "?", "i")]
)
def test_no_step_of_a_chain_is_lost(chain):
    expected = x = np.float32([0, 0.4, -1.7, 300.3, -129.9, 2049.5])
    for dtype in chain:
        expected = expected.astype(dtype)
    nodes = [cast_node(f"x{n}", f"x{n + 1}", dtype) for n, dtype in enumerate(chain)]
    assert_same(run(nodes, {"x0": x}, outputs=nodes[-1].output)[0], expected)


@pytest.mark.parametrize(
    ("x", "dtype"),
    [
        (np.float32([[0.1, -1e-7, 314.15926], [1e20, np.nan, -np.inf]]), object),
        (np.array(np.inf), object),
        (np.int64([-(2**63), 2**62 + 1]), object),
        (np.array([True, False]), object),
        (np.zeros((0, 2), np.float32), object),
        (np.array(["3.14", "1E8", "+INF", "-inf", "NaN", "7"], object), np.float32),
        (np.array(["100.5", "-7", "9007199254740993"], object), np.int64),
        (np.array(["18446744073709551615"], object), np.uint64),
        (np.array("2", object), np.int8),
    ],
)
def test_strings_as_in_onnx_runtime(x, dtype):
    assert_same(cast(x, dtype), oracle(make_model([cast_node("x", "y", dtype)], {"x": x}), {"x": x})[0])


def test_cast_like_a_string():
    feeds = {"x": np.int32([4, 5]), "like": np.array(["a"], object)}
    assert run([node("CastLike", "x like")], feeds)[0].tolist() == ["4", "5"]


def test_text_that_is_no_number():
    with pytest.raises(InvalidArgument, match="not a number"):
        cast(np.array(["one"], object), np.int32)


def test_bit_cast():
    x = np.array([1.5, -2.25])
    assert_same(cast(x, np.complex64, "BitCast"), x.view(np.complex64))
    assert_same(cast(x.view(np.complex64), np.int64, "BitCast"), x.view(np.int64))
    assert cast(np.array([True, False]), np.int8, "BitCast").tolist() == [1, 0]
    assert cast(np.array([-1, 2], ml_dtypes.int4), ml_dtypes.uint4, "BitCast").tolist() == [15, 2]
    with pytest.raises(InvalidArgument, match="cannot be read"):
        cast(np.array([1], ml_dtypes.int4), np.int8, "BitCast")


@pytest.mark.parametrize("dtype", [dtypes.E5M2, dtypes.E8M0, np.dtype("int4")], ids=str)
def test_small_types_move(guard_pages, dtype):
    x = np.array([[1, 2, 4], [4, 1, 2]], dtype)
    nodes = [node("Transpose", "x", "t"), node("Concat", "t w", "c", axis=0), node("Pad", "c pads fill")]
    [y] = run(nodes, {"x": x}, {"w": x[:, :2], "pads": [0, 1, 0, 0], "fill": np.array(2, dtype)}, opset=28)
    assert y.astype(int).tolist() == [[2, 1, 4], [2, 2, 1], [2, 4, 2], [2, 1, 2], [2, 4, 1]]
