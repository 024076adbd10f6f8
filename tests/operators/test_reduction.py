import ml_dtypes
import numpy as np
import pytest
from single_node import Operator, Weight, assert_same, sample
from support import assert_close, normal

from sardonyx.errors import InvalidArgument

pytestmark = pytest.mark.usefixtures("guard_pages")
INF, NAN = np.inf, np.nan
REDUCTIONS = {
    "ReduceL1": lambda x, axes: abs(x).sum(axes),
    "ReduceL2": lambda x, axes: np.sqrt((x * x).sum(axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: np.log(x.sum(axes)),
    "ReduceLogSumExp": lambda x, axes: np.log(np.exp(x).sum(axes)),
    "ReduceMax": lambda x, axes: x.max(axes, initial=-INF),
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize("axes", [(0, 2), (1,), ()])
def test_reductions_at_many_sizes(rng, name, axes):
    reduce = Operator(name, keepdims=0, noop_with_empty_axes=1)
    for shape in (3, 5, 70), (1, 1, 1), (0, 2, 3), (2, 0, 3):
        x = normal(rng, *shape) + (6 if name == "ReduceLogSum" else 0)
        with np.errstate(divide="ignore"):
            assert_close(reduce(x, Weight(np.array(axes, np.int64))), REDUCTIONS[name](x.astype(np.float64), axes))


def test_log_sum_exp_at_the_extremes():
    x = np.float32([[1e4, 1e4], [-1e4, -1e4], [-INF, -INF], [INF, 1], [INF, -INF], [-INF, 2], [NAN, INF]])
    y = Operator("ReduceLogSumExp", opset=13, axes=[1], keepdims=0)(x)
    np.testing.assert_allclose(y, [1e4 + np.log(2), np.log(2) - 1e4, -INF, INF, INF, 2, NAN], rtol=1e-7)


@pytest.mark.parametrize("name", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceProd", "ReduceL2"])
def test_nan_reaches_the_result_from_every_place(name):
    x = np.where(np.eye(71, 70), NAN, 1).astype(np.float32)
    assert np.isnan(Operator(name, keepdims=0)(x, [1])).tolist() == [True] * 70 + [False]


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("ReduceSum", np.int64([2**60, 1, 2**31]), 2**60 + 2**31 + 1),
        ("ReduceProd", np.int64([2**31 + 1, -(2**30) - 1]), (2**31 + 1) * (-(2**30) - 1)),
        ("ReduceMax", np.uint64([2**63 + 1, 2**63, 5]), 2**63 + 1),
        ("ReduceMin", np.int64([2**60 + 1, 2**60 + 2]), 2**60 + 1),
        ("ReduceMin", np.int8([]), 127),
        ("ReduceMean", np.int32([2**31 - 1, 2**31 - 3]), 2**31 - 2),
        ("ReduceMean", np.int32([-3, -4]), -3),
        ("ReduceL1", np.uint32([2**31, 5]), 2**31 + 5),
        ("ReduceL2", np.int32([300_000, -400_000]), 500_000),
        ("ReduceLogSumExp", np.int32([1000, 1000, 1000]), 1001),
        ("ReduceMax", np.array([False] * 70 + [True]), True),
        ("ReduceMin", np.array([True] * 70 + [False]), False),
        ("ReduceSum", np.ones(5000, np.float16), 5000),
    ],
)
def test_other_element_types(name, x, expected):
    assert_same(Operator(name, opset=20, keepdims=0)(x), np.array(expected, x.dtype))


@pytest.mark.parametrize("name", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(
    ("axis", "last", "dtype"), [(0, 0, np.float32), (1, 1, np.float32), (1, 0, np.uint8), (0, 1, np.int64)]
)
def test_arg_ties_and_nan(rng, name, axis, last, dtype):
    arg, expected = Operator(name, axis=axis, keepdims=0, select_last_index=last), getattr(np, name.lower())
    for shape in (37, 70), (1, 1), (2, 70_000):
        x = sample(rng, shape, dtype)
        if dtype is np.float32:
            x[rng.random(shape) < 0.01] = NAN
        assert_same(arg(x), shape[axis] - 1 - expected(np.flip(x, axis), axis) if last else expected(x, axis))


def test_arg_of_a_long_row(rng):
    x = normal(rng, 100_003)
    assert Operator("ArgMax")(x).tolist() == [x.argmax()]


def test_arg_of_nothing():
    arg = Operator("ArgMax", axis=1)
    assert arg(np.zeros((0, 3), np.float32)).shape == (0, 1)
    with pytest.raises(InvalidArgument, match="no element"):
        arg(np.zeros((3, 0), np.float32))


@pytest.mark.parametrize("opset", [11, 13])
def test_hardmax(rng, opset):
    hardmax = Operator("Hardmax", opset=opset, axis=1)
    for shape in (3, 20, 5), (2, 0, 3):
        x = sample(rng, shape)
        assert_same(hardmax(x), hardmax.oracle(x))


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, np.float64, np.int8, np.uint64])
@pytest.mark.parametrize(("axis", "largest"), [(0, 0), (1, 1)])
def test_top_k(rng, dtype, axis, largest):
    top = Operator("TopK", outputs=2, axis=axis, largest=largest)
    for shape, k in ((50, 300), 7), ((40, 40), 40), ((3, 3), 1), ((3, 3), 0), ((0, 0), 0):
        x = sample(rng, shape, dtype)
        order = np.argsort(x.astype(np.float64) * (-1 if largest else 1), axis, kind="stable").take(range(k), axis)
        values, indices = top(x, np.array([k]))
        assert_same(indices, order)
        assert_same(values, np.take_along_axis(x, order, axis))
    for k in 1, -1:
        with pytest.raises(InvalidArgument, match="cannot take the top"):
            top(x, np.array([k]))


@pytest.mark.parametrize("k", [0, 1, 3])
def test_top_k_by_attribute(rng, k):
    x = normal(rng, 2, 3)
    assert_same(Operator("TopK", outputs=2, opset=9, k=k, free=())(x)[0], -np.sort(-x)[:, :k])


@pytest.mark.parametrize("exclusive", [0, 1])
@pytest.mark.parametrize("reverse", [0, 1])
@pytest.mark.parametrize(
    ("name", "function", "axis"), [("CumSum", np.add, 0), ("CumSum", np.add, 1), ("CumProd", np.multiply, 1)]
)
def test_running_totals(rng, name, function, axis, exclusive, reverse):
    scan = Operator(name, exclusive=exclusive, reverse=reverse)
    for shape in (1, 1), (0, 3), (3, 0), (35, 41):
        x = sample(rng, shape, np.int64) | 1
        flipped = (axis,) * reverse
        terms = np.insert(np.flip(x, flipped), 0, function.identity, axis)
        totals = np.flip(np.delete(function.accumulate(terms, axis), -exclusive, axis), flipped)
        assert_same(scan(x, axis), totals)
    assert_same(Operator(name, exclusive=exclusive, reverse=reverse)(Weight(x), axis), totals)


def test_long_running_totals_keep_their_precision(rng):
    assert_same(Operator("CumSum")(np.ones(5000, np.float16), 0), np.arange(1, 5001).astype(np.float16))
    x = normal(rng, 200_000)
    assert_close(Operator("LogCumSumExp")(x), np.logaddexp.accumulate(x.astype(np.float64)), 2e-7)
